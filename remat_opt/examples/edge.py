"""Small networks on an edge device, with the energy of every step. Costs are seconds and joules."""

from dataclasses import replace

from remat_opt.core.graph import Graph
from remat_opt.core.storage import Storage
from remat_opt.examples import blocks
from remat_opt.examples.tape import Tape

# Nominal for a Raspberry Pi 4, which pages to its SD card.
_FLOPS_PER_SECOND, _BYTES_PER_SECOND, _WATTS = 5e9, 4e9, 4.0
_CARD = Storage.preset("raspberry-pi-4")


def edge_vgg() -> Graph:
    """VGG11 with batch norm, on one 32 x 32 image."""
    tape = _tape()
    x = tape.input
    for channels, repeats in ((64, 1), (128, 1), (256, 2), (512, 2), (512, 2)):
        for _ in range(repeats):
            x = blocks.relu(tape, blocks.conv_norm(tape, x, channels))
        x = blocks.pool(tape, x)
    return _with_energy(blocks.with_loss(tape, blocks.dense(tape, x, 10), "edge-vgg"))


def edge_resnet() -> Graph:
    """ResNet-18 on one 32 x 32 image."""
    tape = _tape()
    x = blocks.relu(tape, blocks.conv_norm(tape, tape.input, 64))
    for channels in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = channels // x.shape[0]
        y = blocks.conv_norm(
            tape, blocks.relu(tape, blocks.conv_norm(tape, x, channels, stride=stride)), channels
        )
        shortcut = x if stride == 1 else blocks.conv_norm(tape, x, channels, kernel=1, stride=stride)
        x = blocks.relu(tape, blocks.add(tape, y, shortcut))
    return _with_energy(blocks.with_loss(tape, blocks.dense(tape, blocks.mean(tape, x), 10), "edge-resnet"))


def _tape() -> Tape:
    return Tape(
        1, (3, 32, 32), lambda flops, moved: max(flops / _FLOPS_PER_SECOND, moved / _BYTES_PER_SECOND)
    )


def _with_energy(graph: Graph) -> Graph:
    nodes = []
    for node in graph.nodes:
        write = _CARD.write_latency + node.cost_ram / _CARD.write_bandwidth
        read = _CARD.read_latency + node.cost_ram / _CARD.read_bandwidth
        watts = _CARD.power or 0
        nodes.append(
            replace(
                node,
                cost_energy=_WATTS * node.cost_cpu,
                page_out_time=write,
                page_in_time=read,
                page_out_energy=watts * write,
                page_in_energy=watts * read,
            )
        )
    return Graph(nodes, graph.edges, name=graph.name, fixed_ram=graph.fixed_ram, seconds_per_cost=1)
