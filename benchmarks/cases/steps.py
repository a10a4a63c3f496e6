"""The timed steps that cases are made of. Changing the values and checking them are outside the clock."""

from benchmarks import workloads
from benchmarks.contenders import Contender, Trainer
from benchmarks.rounds import settle, timed
from benchmarks.workloads import Tensors


class Steps:
    """Saves and loads of one checkpoint. Each returns its seconds."""

    def __init__(self, tensors: Tensors, *, settled: bool = True, allocating: bool = True) -> None:
        """Pass `settled=False` for steps that are measured back to back, and `allocating=False`
        where no timed step needs fresh memory.
        """
        self.tensors = tensors
        self.size = workloads.size_of(tensors)
        self._settled = settled
        self._payload = self.size if allocating else 0
        self._saved = ""

    def save(self, contender: Contender, changing: Tensors | None = None) -> float:
        """By default all the tensors change first."""
        self._prepare_save(contender, self.tensors if changing is None else changing)
        return timed(contender.save, self.tensors)[0]

    def async_save(self, contender: Trainer) -> float:
        """The time blocked. The tensors are then erased, and must come back from the checkpoint."""
        self._prepare_save(contender, self.tensors)
        seconds, future = timed(contender.async_save, self.tensors)
        workloads.erase(self.tensors)
        future.result()
        contender.load_into(self.tensors)
        workloads.check(self.tensors, self._saved, contender.label)
        return seconds

    def load(self, contender: Contender) -> float:
        self._settle()
        seconds, loaded = timed(contender.load)
        workloads.check(loaded, self._saved, contender.label)
        return seconds

    def load_into(self, contender: Contender) -> float:
        workloads.erase(self.tensors)
        self._settle()
        seconds, _ = timed(contender.load_into, self.tensors)
        workloads.check(self.tensors, self._saved, contender.label)
        return seconds

    def _prepare_save(self, contender: Contender, changing: Tensors) -> None:
        workloads.change(changing)
        self._saved = workloads.fingerprint(self.tensors)
        contender.make_room()
        self._settle()

    def _settle(self) -> None:
        if self._settled:
            settle(self._payload)
