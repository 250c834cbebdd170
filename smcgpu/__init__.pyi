from .control import predictive, value
from .errors import CollapseWarning, ConvergenceWarning, InferenceError, ModelError, Status
from .inference.checkpoints import checkpointing
from .inference.compiling import COMPILER_OPTIONS
from .inference.density import log_density
from .inference.devices import replicate
from .inference.explaining import explain
from .inference.filtering import filter
from .inference.forecasting import forecast
from .inference.inferring import infer
from .inference.simulation import simulate
from .inference.smoothing import smooth
from .kernels.moves import HMC, MALA, RandomWalk
from .lazy import RandomFunction
from .learning.fitting import fit
from .learning.gibbs import particle_gibbs
from .learning.marginal import pmmh
from .learning.nested import smc2
from .model import Model
from .results.explanation import Explanation
from .results.parameters import ChainResult, FitResult, SMC2Result
from .results.predictions import Predictions
from .results.types import FilterResult, Posterior, Simulation, Summaries, Trajectories
from .slots import ChineseRestaurant, Slots
from .streams.stream import Stream

__version__: str

__all__ = [
    "COMPILER_OPTIONS",
    "HMC",
    "MALA",
    "ChainResult",
    "ChineseRestaurant",
    "CollapseWarning",
    "ConvergenceWarning",
    "Explanation",
    "FilterResult",
    "FitResult",
    "InferenceError",
    "Model",
    "ModelError",
    "Posterior",
    "Predictions",
    "RandomFunction",
    "RandomWalk",
    "SMC2Result",
    "Simulation",
    "Slots",
    "Status",
    "Stream",
    "Summaries",
    "Trajectories",
    "checkpointing",
    "explain",
    "filter",
    "fit",
    "forecast",
    "infer",
    "log_density",
    "particle_gibbs",
    "pmmh",
    "predictive",
    "replicate",
    "simulate",
    "smc2",
    "smooth",
    "value",
]
