# No port is published and the network is internal: a scheduler runs anyone's code.
name: bigkrr

x-node: &node
  build:
    context: ../..
    dockerfile: cluster/compose/Dockerfile
  init: true
  user: "${OWNER:-1000:1000}"
  volumes: [".:/job"]

services:
  scheduler:
    <<: *node
    command: dask scheduler --port 8786 --dashboard-address 127.0.0.1:8787
  worker:
    <<: *node
    command: dask worker tcp://scheduler:8786 --nthreads 2 --memory-limit 4GB
    depends_on: [scheduler]
    restart: unless-stopped
    deploy:
      replicas: 2
  bigkrr:
    <<: *node
    entrypoint: bigkrr
    profiles: [client]

networks:
  default:
    internal: true
