"""Which layers have a sliding window, and which are recurrent."""

from collections.abc import Callable

from ..checkpoints.config.settings import Settings

FULL, SLIDING = "full_attention", "sliding_attention"
IS_RECURRENT = {
    FULL: False,
    "attention": False,
    "indexed_attention": False,
    "linear_attention": True,
    "mamba": True,
    "conv": True,
}


def read_layer_types(config: Settings, slides: Callable[[int], object]) -> list[str]:
    """Each layer's attention type.

    Without `layer_types`, `slides(index)` says which have a window.
    """
    count = config.size("num_hidden_layers")
    usual = [SLIDING if slides(index) else FULL for index in range(count)]
    kinds = config.one_each("layer_types", count, usual)
    if any(kind not in (FULL, SLIDING) for kind in kinds):
        config.refuse("layer_types")
    return kinds


def read_windows(config: Settings, slides: Callable[[int], object]) -> list[int | None]:
    window = config.optional_size("sliding_window")
    return [window if kind == SLIDING else None for kind in read_layer_types(config, slides)]


def read_optional_windows(config: Settings, slides: Callable[[int], object]) -> list[int | None]:
    """Each layer's window, for families that turn windows on with `use_sliding_window`."""
    is_on = config.flag("use_sliding_window")
    return read_windows(config if is_on else config.with_values(sliding_window=None), slides)


def read_recurrent_layers(
    config: Settings, recurs: Callable[[int], object], key: str = "layer_types"
) -> list[bool]:
    """Which layers are recurrent. If the config does not list them, `recurs(index)` decides."""
    count = config.size("num_hidden_layers")
    usual = ["linear_attention" if recurs(index) else FULL for index in range(count)]
    kinds = [IS_RECURRENT.get(str(x)) for x in config.one_each(key, count, usual)]
    if None in kinds:
        config.refuse(key)
    if all(kinds):
        config.refuse("layer_types", "; at least one layer must attend")
    return list(map(bool, kinds))
