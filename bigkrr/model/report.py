"""What a fit did, and how far to trust it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    route: str  # One of `routes.ROUTES`
    solver: str  # Dual: "direct", "cg" or "minres". Primal: "cholesky" or "qr". Other losses: "newton".
    gram: str  # "zarr", "recompute" or "tree"; "none" on the other routes
    n_samples: int
    n_features: int
    n_iter: int
    residual: float  # The worst target's true relative residual
    residual_floor: float  # About the least that float64 allows
    converged: bool  # Whether the residual is within tol
    stop: str  # "tolerance", "precision" or "singular"
    rank: int = 0  # Of the preconditioner
    tiles_computed: int = 0  # Stored tiles that this run wrote
    tiles_reused: int = 0  # Stored tiles from an earlier run
    resumed_from: int = 0  # An iteration
    seconds: float = 0.0
    precision: str = "float64"  # "mixed" if float32 sweeps did the work to the end
    gradient_norm: float | None = None  # For Newton's method, where it is the residual
    objective: float | None = None  # For Newton's method: Σ w ℓ + (alpha / 2) ‖f‖²
    # "sampled rows" if the residual is a tree's or float32's, and was checked against some exact rows
    verified: str = "all rows"
    distance: float | None = None  # On centres or regions: an estimate of the distance from the exact model
    n_centres: int | None = None
    n_regions: int | None = None

    @property
    def approximation(self) -> str:
        """What an approximate fit was made on, in words."""
        return f"{self.n_regions:,} regions" if self.n_regions else f"{self.n_centres:,} centres"
