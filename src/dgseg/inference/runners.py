"""Running a network in PyTorch."""

from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from dgseg.cuda_graphs import GraphCache, can_capture
from dgseg.hardware import Hardware
from dgseg.inference.base_runner import InferenceFunction, Runner
from dgseg.inference.ensembles import Ensemble
from dgseg.inference.folding import cast_encoder_weights, fold_network
from dgseg.inference.transfers import copy_to_host
from dgseg.inference.weight_tracking import NetworkSnapshot, WeightTracker
from dgseg.methods.protocol import is_capturable
from dgseg.models.segmenter import Segmenter


class TorchRunner(Runner):
    """Runs a folded copy of the network. `run` folds it again if a caller has modified the network."""

    runtime = "pytorch"
    tracker: WeightTracker

    def __init__(self, network: Segmenter | Ensemble | WeightTracker, hardware: Hardware) -> None:
        """A module is moved to the device and set to evaluation mode. A tracked one is not modified."""
        super().__init__(hardware)
        self.tracker = (
            network
            if isinstance(network, WeightTracker)
            else WeightTracker(hardware.move_to_device(network).eval())
        )
        self._refold_network()

    def __call__(self, images: Tensor) -> Tensor:
        with self.hardware.autocast():
            if isinstance(self._folded_network, Ensemble):
                return self._folded_network(images)
            return self._folded_network.outputs(images).logits

    @property
    def is_stateless(self) -> bool:
        network = self.tracker.network
        return not self.tracker.is_exposed and isinstance(network, Segmenter) and not network.methods

    def _run(self, function: InferenceFunction) -> list[NDArray[Any]]:
        if self.tracker.is_exposed:
            if self._snapshot and not self._snapshot.is_stale():
                device = self.hardware.device
                *arrays, is_stale = copy_to_host(
                    [*function(), self._snapshot.compute_stale_flag(device)], device
                )
                if not is_stale:
                    return arrays
            self._refold_network()
        return super()._run(function)

    def _refold_network(self) -> None:
        network, device = self.tracker.network, self.hardware.device
        self._snapshot: NetworkSnapshot | None = None
        self.graphs = None
        self._folded_network: Segmenter | Ensemble
        if isinstance(network, Ensemble):
            self._folded_network = Ensemble(
                [fold_network(member, device) for member in network.members], network.kind, network.decoder
            )
        else:
            assert isinstance(network, Segmenter)
            self._folded_network = fold_network(network, device)
            self.align_corners = network.head.align_corners
            if can_capture(device) and is_capturable(network) and not self.tracker.is_exposed:
                self.graphs, self.class_count = GraphCache(), network.classes
                cast_encoder_weights(self._folded_network, self.hardware.dtype)
        if self.tracker.is_exposed:
            self._snapshot = NetworkSnapshot(network, self._folded_network)
