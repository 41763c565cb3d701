"""The example networks. Sizes are float32, and costs are estimated seconds on a GPU."""

from remat_opt._support.units import require_number
from remat_opt.core.graph import Graph, Node
from remat_opt.examples.tape import Activation, Tape


def chain(length: int) -> Graph:
    """`length` layers, a loss and their gradients, all of cost 1 and size 1."""
    require_number("length", length, least=1, whole=True)
    last = 2 * length
    nodes = [Node(index, 1, 1, backward=index >= length) for index in range(last + 1)]
    edges = [(index, index + 1) for index in range(last)] + [(index, last - index) for index in range(length)]
    return Graph(nodes, edges, name=f"chain:{length}")


def vgg16(batch_size: int = 64) -> Graph:
    """VGG16 on 224 x 224 images."""
    tape = _tape(batch_size, (3, 224, 224))
    x = tape.input
    for channels, repeats in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(repeats):
            x = _relu(tape, _conv(tape, x, channels))
        x = _pool(tape, x)
    for _ in range(2):
        x = _relu(tape, _dense(tape, x, 4096))
    return _with_loss(tape, _dense(tape, x, 1000), "vgg16")


def resnet50(batch_size: int = 64) -> Graph:
    """ResNet-50 on 224 x 224 images."""
    tape = _tape(batch_size, (3, 224, 224))
    x = _pool(tape, _relu(tape, _conv_norm(tape, tape.input, 64, kernel=7, stride=2)))
    for width, repeats in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(repeats):
            stride = 2 if block == 0 and width > 64 else 1
            y = _relu(tape, _conv_norm(tape, x, width, kernel=1))
            y = _relu(tape, _conv_norm(tape, y, width, stride=stride))
            y = _conv_norm(tape, y, 4 * width, kernel=1)
            shortcut = x if block else _conv_norm(tape, x, 4 * width, kernel=1, stride=stride)
            x = _relu(tape, _sum(tape, y, shortcut))
    x = tape.add("mean", (x.shape[0],), x, saves_inputs=False)
    return _with_loss(tape, _dense(tape, x, 1000), "resnet50")


def unet(batch_size: int = 16) -> Graph:
    """A U-Net of four levels on 256 x 256 images, with two classes."""
    tape = _tape(batch_size, (3, 256, 256))

    def two_convolutions(x: Activation, channels: int) -> Activation:
        return _relu(tape, _conv(tape, _relu(tape, _conv(tape, x, channels)), channels))

    x, skips = tape.input, []
    for channels in (64, 128, 256, 512):
        skips.append(two_convolutions(x, channels))
        x = _pool(tape, skips[-1])
    x = two_convolutions(x, 1024)
    for skip in reversed(skips):
        channels, weights = skip.shape[0], 4 * x.shape[0] * skip.shape[0]
        x = tape.add("upconv", skip.shape, x, flops=2 * skip.values * x.shape[0], weights=weights)
        x = tape.add("concat", (2 * channels, *skip.shape[1:]), skip, x, saves_inputs=False)
        x = two_convolutions(x, channels)
    return _with_loss(tape, _conv(tape, x, 2, kernel=1), "unet")


def transformer(layers: int = 12, batch_size: int = 8) -> Graph:
    """Pre-norm blocks of width 768 with 12 heads, on 1,024 tokens, with unfused attention."""
    require_number("layers", layers, least=1, whole=True)
    tokens, width, heads, vocabulary = 1024, 768, 12, 8192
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
        x = _sum(tape, x, linear(y, width))
        y = linear(norm(x), 4 * width)
        x = _sum(tape, x, linear(tape.add("gelu", y.shape, y), width))
    return _with_loss(tape, linear(norm(x), vocabulary), f"transformer:{layers}")


def _tape(batch_size: int, sample_shape: tuple[int, ...]) -> Tape:
    require_number("batch_size", batch_size, least=1, whole=True)
    return Tape(batch_size, sample_shape)


def _conv(tape: Tape, x: Activation, channels: int, kernel: int = 3, stride: int = 1) -> Activation:
    height, width = x.shape[1] // stride, x.shape[2] // stride
    weights = x.shape[0] * channels * kernel * kernel
    return tape.add("conv", (channels, height, width), x, flops=2 * weights * height * width, weights=weights)


def _conv_norm(tape: Tape, x: Activation, channels: int, kernel: int = 3, stride: int = 1) -> Activation:
    x = _conv(tape, x, channels, kernel, stride)
    return tape.add("norm", x.shape, x, weights=2 * channels)


def _relu(tape: Tape, x: Activation) -> Activation:
    return tape.add("relu", x.shape, x, saves_inputs=False, saves_result=True)


def _pool(tape: Tape, x: Activation) -> Activation:
    return tape.add("pool", (x.shape[0], x.shape[1] // 2, x.shape[2] // 2), x)


def _dense(tape: Tape, x: Activation, features: int) -> Activation:
    return tape.add("dense", (features,), x, flops=2 * x.values * features, weights=x.values * features)


def _sum(tape: Tape, x: Activation, y: Activation) -> Activation:
    return tape.add("add", x.shape, x, y, saves_inputs=False)


def _with_loss(tape: Tape, prediction: Activation, name: str) -> Graph:
    tape.add("loss", (), prediction)
    return tape.training_graph(name)
