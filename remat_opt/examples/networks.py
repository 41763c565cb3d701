"""The example networks. Sizes are float32, and costs are estimated seconds on a GPU."""

import math

from remat_opt._support.units import require_number
from remat_opt.core.graph import Graph, Node
from remat_opt.examples.adam import with_adam
from remat_opt.examples.blocks import add, conv, conv_norm, dense, mean, pool, relu, with_loss
from remat_opt.examples.sizes import require_size
from remat_opt.examples.tape import Activation, Tape


def chain(length: int) -> Graph:
    """`length` layers, a loss and their gradients, all of cost 1 and size 1."""
    require_size("length", length, 2, 1)
    last = 2 * length
    nodes = [Node(index, 1, 1, backward=index >= length) for index in range(last + 1)]
    edges = [(index, index + 1) for index in range(last)] + [(index, last - index) for index in range(length)]
    return Graph(nodes, edges, name=f"chain:{length}", seconds_per_cost=1)


def vgg16(batch_size: int = 64) -> Graph:
    """VGG16 on 224 x 224 images."""
    tape = _tape(batch_size, (3, 224, 224))
    x = tape.input
    for channels, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            x = relu(tape, conv(tape, x, channels))
        x = pool(tape, x)
    for _ in range(2):
        x = relu(tape, dense(tape, x, 4096))
    return with_loss(tape, dense(tape, x, 1000), "vgg16")


def mobilenet(batch_size: int = 64) -> Graph:
    """MobileNet v1 on 224 x 224 images."""
    tape = _tape(batch_size, (3, 224, 224))
    x = relu(tape, conv_norm(tape, tape.input, 32, stride=2))
    for channels in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        stride = 2 if 64 < channels != x.shape[0] else 1
        shape = (x.shape[0], x.shape[1] // stride, x.shape[2] // stride)
        x = tape.add("depthwise", shape, x, flops=18 * math.prod(shape), weights=9 * shape[0])
        x = relu(tape, tape.add("norm", shape, x, weights=2 * shape[0]))
        x = relu(tape, conv_norm(tape, x, channels, kernel=1))
    return with_loss(tape, dense(tape, mean(tape, x), 1000), "mobilenet")


def resnet50(batch_size: int = 64) -> Graph:
    """ResNet-50 on 224 x 224 images."""
    tape = _tape(batch_size, (3, 224, 224))
    x = pool(tape, relu(tape, conv_norm(tape, tape.input, 64, kernel=7, stride=2)))
    for width, repeats in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(repeats):
            stride = 2 if block == 0 and width > 64 else 1
            y = relu(tape, conv_norm(tape, x, width, kernel=1))
            y = relu(tape, conv_norm(tape, y, width, stride=stride))
            y = conv_norm(tape, y, 4 * width, kernel=1)
            shortcut = x if block else conv_norm(tape, x, 4 * width, kernel=1, stride=stride)
            x = relu(tape, add(tape, y, shortcut))
    x = mean(tape, x)
    return with_loss(tape, dense(tape, x, 1000), "resnet50")


def unet(batch_size: int = 16) -> Graph:
    """A U-Net of four levels on 256 x 256 images, with two classes."""
    tape = _tape(batch_size, (3, 256, 256))

    def two_convolutions(x: Activation, channels: int) -> Activation:
        return relu(tape, conv(tape, relu(tape, conv(tape, x, channels)), channels))

    x, skips = tape.input, []
    for channels in (64, 128, 256, 512):
        skips.append(two_convolutions(x, channels))
        x = pool(tape, skips[-1])
    x = two_convolutions(x, 1024)
    for skip in reversed(skips):
        channels, weights = skip.shape[0], 4 * x.shape[0] * skip.shape[0]
        x = tape.add("upconv", skip.shape, x, flops=2 * skip.values * x.shape[0], weights=weights)
        x = tape.add("concat", (2 * channels, *skip.shape[1:]), skip, x, saves_inputs=False)
        x = two_convolutions(x, channels)
    return with_loss(tape, conv(tape, x, 2, kernel=1), "unet")


def transformer(layers: int = 12, batch_size: int = 8, *, adam: bool = False) -> Graph:
    """Pre-norm blocks of width 768 with 12 heads, on 1,024 tokens, with unfused attention.

    `adam` makes it a whole step, in which Adam updates weights and moments that are stored tensors.
    """
    require_size("layers", layers, *((68, 23) if adam else (28, 8)))
    name = f"transformer{'-adam' * adam}:{layers}"
    return _transformer(name, layers, batch_size, adam, tokens=1024, width=768, heads=12, vocabulary=8192)


def transformer_7b(batch_size: int = 1, *, adam: bool = False) -> Graph:
    """32 such blocks of width 4,096, on 2,048 tokens: 6.7 billion parameters."""
    name = f"transformer-7b{'-adam' * adam}"
    return _transformer(name, 32, batch_size, adam, tokens=2048, width=4096, heads=32, vocabulary=32000)


def lstm(steps: int = 32, batch_size: int = 64) -> Graph:
    """A grid of three LSTM layers of width 1,024, unrolled over `steps`."""
    require_size("steps", steps, 18, 4)
    width, tape = 1024, _tape(batch_size, (steps, 1024))
    weights = 8 * width * width
    states: list[tuple[Activation, ...]] = [(), (), ()]  # by layer: the hidden state and the cell
    for step in range(steps):
        x = Activation((width,), None)
        for layer, state in enumerate(states):
            gates = tape.add(
                "gates", (4 * width,), x, *state[:1], flops=2 * weights, weights=weights, shared=step > 0
            )
            cell = tape.add("cell", (width,), gates, *state[1:])
            x = tape.add("hidden", (width,), gates, cell)
            states[layer] = (x, cell)
    return with_loss(tape, dense(tape, x, 1000), f"lstm:{steps}")


def _transformer(
    name: str,
    layers: int,
    batch_size: int,
    adam: bool,
    *,
    tokens: int,
    width: int,
    heads: int,
    vocabulary: int,
) -> Graph:
    tape = _tape(batch_size, (tokens,))

    def linear(x: Activation, features: int) -> Activation:
        weights = x.shape[-1] * features
        return tape.add("linear", (tokens, features), x, flops=2 * tokens * weights, weights=weights)

    def norm(x: Activation) -> Activation:
        return tape.add("norm", x.shape, x, weights=2 * width)

    x = tape.add("embedding", (tokens, width), tape.input, weights=vocabulary * width)
    attention_flops = 2 * tokens * tokens * width
    for _ in range(layers):
        y = norm(x)
        query, key, value = (linear(y, width) for _ in range(3))
        y = tape.add("scores", (heads, tokens, tokens), query, key, flops=attention_flops)
        y = tape.add("softmax", y.shape, y, saves_inputs=False, saves_result=True)
        y = tape.add("attend", x.shape, y, value, flops=attention_flops)
        x = add(tape, x, linear(y, width))
        y = linear(norm(x), 4 * width)
        x = add(tape, x, linear(tape.add("gelu", y.shape, y), width))
    graph = with_loss(tape, linear(norm(x), vocabulary), name)
    return with_adam(graph, tape.weight_bytes) if adam else graph


def _tape(batch_size: int, sample_shape: tuple[int, ...]) -> Tape:
    require_number("batch_size", batch_size, least=1, whole=True)
    return Tape(batch_size, sample_shape)
