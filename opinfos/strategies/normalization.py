"""Normalization with and without a weight, a bias and running statistics."""

from hypothesis import strategies as st
from hypothesis.strategies import DrawFn, SearchStrategy

from gradaudit import Make, SampleInput
from gradaudit.strategies import calls, optional, shapes, sizes, tensors
from opinfos.strategies._common import leading

EPS = st.sampled_from([None, 1e-3, 0.1])


def affine(make: Make, shape: tuple[int, ...]) -> dict[str, SearchStrategy[object]]:
    return {"weight": optional(tensors(make, shape)), "bias": optional(tensors(make, shape))}


@st.composite
def images(draw: DrawFn, least_dims: int, channels: int | None = None) -> tuple[int, ...]:
    spatial = shapes(draw(st.integers(least_dims, 3)), most=48)
    return draw(leading(channels, unbatched=False)) + draw(spatial)


@st.composite
def channels(draw: DrawFn, make: Make, switch: str, least_dims: int) -> SampleInput:
    """Draws calls of batch and instance norm. `switch` is the argument that chooses the input's own statistics."""
    shape, own = draw(images(least_dims)), draw(st.booleans())
    mean = variance = None
    if not own or draw(st.booleans()):
        mean = tensors(make, shape[1:2], requires_grad=False)
        variance = tensors(make, shape[1:2], between=(0.1, 2.0), requires_grad=False)
    return draw(calls(tensors(make, shape), mean, variance, **affine(make, shape[1:2]), **{switch: own}, eps=EPS))


@st.composite
def layers(draw: DrawFn, make: Make, *, bias: bool = True) -> SampleInput:
    shape = draw(shapes(draw(st.integers(1, 4))))
    normalized = shape[-draw(st.integers(1, len(shape))) :]
    parameters = {name: values for name, values in affine(make, normalized).items() if bias or name != "bias"}
    return draw(calls(tensors(make, shape), normalized, **parameters, eps=EPS))


@st.composite
def groups(draw: DrawFn, make: Make) -> SampleInput:
    count = draw(sizes(1, 3))
    shape = draw(images(0, count * draw(sizes(1, 4))))
    return draw(calls(tensors(make, shape), count, **affine(make, shape[1:2]), eps=EPS))


@st.composite
def neighbouring_channels(draw: DrawFn, make: Make) -> SampleInput:
    alpha, beta, k = (st.sampled_from([1.0, None, 0.5, 2.0]) for _ in range(3))
    return draw(calls(tensors(make, draw(images(1))), sizes(1, 6), alpha=alpha, beta=beta, k=k))
