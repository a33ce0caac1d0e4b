"""The one list of algorithms. The zoo, sweeps, the command line and the contract tests all read it."""

from sb3_rvs.algorithms import atoms, auto, bc, bcq, cql, crr, flow, gcsl, iql, onestep, rebrac, rvs, td3, td3_bc
from sb3_rvs.training.algorithm import OfflineAlgorithm

#: Every algorithm by its zoo name.
ALL_ALGORITHMS: dict[str, type[OfflineAlgorithm]] = {
    "auto": auto.AutoLearner,
    "bc": bc.BC,
    "rvs_g": rvs.RvSG,
    "rvs_r": rvs.RvSR,
    "atoms": atoms.AtomsOfBehavior,
    "flow": flow.FlowMatching,
    "offline_td3": td3.OfflineTD3,
    "td3_bc": td3_bc.TD3BC,
    "crr": crr.CRR,
    "cql": cql.CQL,
    "iql": iql.IQL,
    "bcq": bcq.BCQ,
    "rebrac": rebrac.ReBRAC,
    "onestep": onestep.OnestepRL,
    "gcsl": gcsl.GCSL,
}
#: The algorithms that never step an environment.
ALGORITHMS = {name: algorithm for name, algorithm in ALL_ALGORITHMS.items() if not algorithm.steps_env}


def get_saved_class(saved_as: str) -> type[OfflineAlgorithm] | None:
    """Return the most general class that opens zips with this algorithm name, or None if none is registered."""
    bases = (base for algorithm in ALL_ALGORITHMS.values() for base in algorithm.__mro__)
    return next((base for base in bases if vars(base).get("saved_as") == saved_as), None)
