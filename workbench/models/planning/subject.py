"""What a plan needs of a model, whatever kind it is."""

from collections.abc import Collection, Mapping, Sequence

from workbench.models.steps import Blobs

Units = dict[str, tuple[str, ...]]  # what is kept or not as one, with its layers
# With this many weights a run is slow, so the search is shorter and runs a quicker stand-in.
LARGE = 4_000_000


class Subject:
    """Each method that takes layers gives the outputs for each sample."""

    name: str
    backend: str
    device: str
    fingerprint: str
    exact: list[Blobs]
    work: Mapping[str, int]  # the multiply-adds of each layer that the precision can touch
    is_large = False
    notes: tuple[str, ...] = ()

    def levels(self) -> Sequence[Units]:
        """The usual units. A later level is for a target that the earlier ones cannot meet."""
        return [{name: (name,) for name in self.work}]

    def names(self) -> Collection[str]:
        """That a pattern may match."""
        return self.work

    def prepare(self, units: Units) -> None:
        """Layers will be kept by these units."""

    def keeping(self, layers: frozenset[str]) -> list[Blobs]:
        raise NotImplementedError

    def confirming(self, layers: frozenset[str]) -> list[Blobs] | None:
        """As it will really run, if `keeping` is a stand-in for that."""
        return None

    def alone(self, layers: Collection[str]) -> list[Blobs]:
        """With only these at the precision."""
        return self.keeping(frozenset(self.work) - set(layers))

    def covered(self, layers: Collection[str]) -> Collection[str]:
        """All that is in fp32 when these are kept."""
        return layers

    def weight_bytes(self, layers: Collection[str]) -> int:
        raise NotImplementedError
