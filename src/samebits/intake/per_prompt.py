"""The prompts of one call to `LLM`, where an argument may be one for all or one for each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

from ..util import checks
from ..util.errors import naming
from .checked import Checked
from .intake import Intake

C = TypeVar("C", bound=Checked)


def batch_of(prompts: Any) -> list[Any]:
    batch = [prompts] if isinstance(prompts, str | Mapping) else checks.items("prompts", prompts)
    return [batch] if batch and isinstance(batch[0], Integral) else batch


class PromptList:
    """Prompts, each with its parameters, priority and adapter. The list keeps adapters loaded."""

    def __init__(self, prompts: list[Any], params: Any, priority: Any, lora_request: Any) -> None:
        count, self._prompts = len(prompts), prompts
        self._params = _one_each("sampling_params", params, count)
        self._priorities = _one_each("priority", 0 if priority is None else priority, count)
        self._loras = _one_each("lora_request", lora_request, count)
        self._intakes: dict[Any, tuple[Intake, object]] = {}  # by the adapter's path

    def check(
        self,
        intake_for: Callable[[Any], tuple[Intake, object]],
        check: Callable[..., C],
        check_params: Callable[[Any], Any],
    ) -> list[C]:
        requests = []
        checked: dict[int, Any] = {}  # parameters that prompts share are checked once
        each = zip(self._prompts, self._params, self._priorities, self._loras, strict=True)
        for index, (prompt, params, priority, lora) in enumerate(each):
            with naming("prompt", index, len(self._prompts)):
                if id(params) not in checked:
                    checked[id(params)] = check_params(params)
                if (path := getattr(lora, "lora_path", id(lora))) not in self._intakes:
                    self._intakes[path] = intake_for(lora)
                request = check(self._intakes[path][0], prompt, checked[id(params)], priority)
                requests.append(replace(request, lora_request=lora))  # one folder, several names
        return requests


def _one_each(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        return [value] * count
    if len(values := list(value)) != count:
        raise ValueError(f"{name} has {len(values)} entries for {count} prompts")
    return values
