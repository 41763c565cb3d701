"""The layers that the example networks are made of."""

from remat_opt.core.graph import Graph
from remat_opt.examples.tape import Activation, Tape


def conv(tape: Tape, x: Activation, channels: int, kernel: int = 3, stride: int = 1) -> Activation:
    height, width = x.shape[1] // stride, x.shape[2] // stride
    weights = x.shape[0] * channels * kernel * kernel
    return tape.add("conv", (channels, height, width), x, flops=2 * weights * height * width, weights=weights)


def conv_norm(tape: Tape, x: Activation, channels: int, kernel: int = 3, stride: int = 1) -> Activation:
    x = conv(tape, x, channels, kernel, stride)
    return tape.add("norm", x.shape, x, weights=2 * channels)


def relu(tape: Tape, x: Activation) -> Activation:
    return tape.add("relu", x.shape, x, saves_inputs=False, saves_result=True)


def pool(tape: Tape, x: Activation) -> Activation:
    return tape.add("pool", (x.shape[0], x.shape[1] // 2, x.shape[2] // 2), x)


def dense(tape: Tape, x: Activation, features: int) -> Activation:
    return tape.add("dense", (features,), x, flops=2 * x.values * features, weights=x.values * features)


def add(tape: Tape, x: Activation, y: Activation) -> Activation:
    return tape.add("add", x.shape, x, y, saves_inputs=False)


def mean(tape: Tape, x: Activation) -> Activation:
    return tape.add("mean", (x.shape[0],), x, saves_inputs=False)


def with_loss(tape: Tape, prediction: Activation, name: str) -> Graph:
    tape.add("loss", (), prediction)
    return tape.training_graph(name)
