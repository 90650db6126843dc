apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: bigkrr
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: bigkrr
          args: [dask, scheduler]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: bigkrr
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: bigkrr
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4"]
          envFrom:
            - secretRef: {name: bigkrr-s3}
          resources:
            limits: {cpu: "4", memory: 16Gi}
---
# A scheduler runs anyone's code, so only the cluster's own pods and the operator may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bigkrr
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: bigkrr}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: bigkrr}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
