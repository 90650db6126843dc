"""Any convex loss on explicit features, by Newton's method in passes over the rows."""

from dataclasses import replace

import numpy as np

from bigkrr.arrays import column_norms, is_sparse
from bigkrr.kernels.features import feature_map
from bigkrr.kernels.kernel import Kernel
from bigkrr.model.bases import FeatureBasis
from bigkrr.model.function import Fit, Record
from bigkrr.operators.streamed.minimising import InitialPoint, Minimiser
from bigkrr.operators.streamed.risk import Risk
from bigkrr.operators.streamed.sampling import TargetStatistics
from bigkrr.operators.streamed.spaces import FeatureFunctions, Space
from bigkrr.planning.plan import Plan
from bigkrr.routes.preparation import Prepared
from bigkrr.routes.primal.fit import middle
from bigkrr.routes.route import LossSolution, LossSystem, State, StreamingRoute, checkpoints
from bigkrr.routes.session import Session
from bigkrr.rows.guarding import TrainingData
from bigkrr.solvers.descent import Descent


class PrimalLossRoute(StreamingRoute):
    """Minimises any convex loss on explicit features."""

    def __init__(self, session: Session, data: Prepared, kernel: Kernel, plan: Plan, n_columns: int) -> None:
        resources, features = session.resources(), feature_map(kernel, data.X.shape[1])
        assert features is not None
        room = max(resources.memory // 2 - plan.memory, resources.memory // 8)
        plan = replace(plan, memory_allowance=room, disk_allowance=resources.disk)
        super().__init__(session, data, kernel, plan, data.X, n_columns)
        self._features = features

    def solve(self, system: LossSystem) -> LossSolution:
        features, fit_intercept, self._targets = self._features, self.data.fit_intercept, system.Y
        self.passes.use(system.Y, self.data.weight_rows)
        statistics = TargetStatistics.take(self.passes, 0)  # No seed: it sets only the origin and the start.
        initial, X = InitialPoint.of(statistics, system.loss, fit_intercept), statistics.sample.rows.X
        usual = features(X[:: 1 + X.shape[0] // 64])
        shift = middle(usual) if fit_intercept and not is_sparse(usual) else np.zeros(features.width)
        risk = Risk(
            self.passes,
            Space(FeatureFunctions(features, shift)),
            initial.scaled_loss,
            system.alphas,
            fit_intercept,
        )
        state = Descent(initial.start(features.width), initial.scale)

        def restore(saved: State) -> None:
            state.point, state.n_iter = saved["point"], int(saved["n_iter"])

        with checkpoints(
            self._folder(system),
            self.progress,
            lambda: {"point": state.point, "n_iter": state.n_iter},
            restore,
        ) as save:
            resumed_from = state.n_iter
            found = Minimiser(risk, initial).run(state, self.tol, self._session.settings.max_iter, save)
        assert state.value is not None
        coef, unit = initial.scaled_loss.unit * found.coefficients, initial.scaled_loss.unit
        intercept = initial.scaled_loss.offset + unit * found.intercept - shift @ coef
        return LossSolution(
            **vars(replace(found, coefficients=coef, intercept=intercept, resumed_from=resumed_from)),
            norms=column_norms(coef),
            objective=float(state.value @ np.square(unit)),
        )

    def to_fit(self, solution: LossSolution) -> Fit:
        training = TrainingData(self.data.X, self.data.weight_rows, self._targets)
        report, record = self._report(solution, "newton"), Record(None, training=training)
        return self._fit_of(solution, FeatureBasis(self._features), solution.norms, report, record)
