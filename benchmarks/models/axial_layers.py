"""`AxialAttention2d` on a GPU: eager and compiled, in float32 and under autocast."""

from functools import partial

from axattn import AxialAttention2d

from .untuned import build_with_baselines, build_with_compiled
from .zoo import Comparison


def _build_comparison(
    dim: int,
    image_size: int,
    batch_size: int,
    use_autocast: bool,
    dropout: float = 0.0,
    mode: str | None = None,
) -> Comparison:
    build_eager = partial(
        build_with_baselines, "relative", partial(AxialAttention2d, dim, dropout=dropout)
    )
    build_models = partial(build_with_compiled, build_eager, mode)
    input_shape = 1, dim, image_size, image_size
    return Comparison("modules", build_models, input_shape, batch_size, use_autocast)


AXIAL_LAYERS = {
    f"AxialAttention2d({dim}), {'autocast' if use_autocast else 'float32'}": _build_comparison(
        dim, image_size, batch_size, use_autocast
    )
    for dim, image_size, batch_size in ((64, 128, 8), (256, 64, 16), (512, 32, 32))
    for use_autocast in (False, True)
}
AXIAL_LAYERS["AxialAttention2d(64), autocast, dropout, reduce-overhead"] = _build_comparison(
    64, 128, 8, use_autocast=True, dropout=0.1, mode="reduce-overhead"
)
