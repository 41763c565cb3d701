"""TFLite models built from the schema, and TFLite Micro's interpreter on them."""

import random
import re

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from tflite_micro import runtime

_TYPES = {"f4": schema.TensorType.FLOAT32, "i4": schema.TensorType.INT32}


def made(kind, **fields):
    thing = getattr(schema, f"{kind}T")()
    vars(thing).update(fields)
    return thing


class Builder:
    def __init__(self):
        self.graph = made("SubGraph", tensors=[], operators=[], inputs=[], outputs=[])
        self.model = made(
            "Model", version=3, subgraphs=[self.graph], operatorCodes=[], buffers=[made("Buffer")]
        )
        self._rng = np.random.default_rng(0)

    def shape(self, tensor):
        return self.graph.tensors[tensor].shape

    def tensor(self, shape, **fields):
        self.graph.tensors.append(
            made("Tensor", shape=list(shape), name=f"t{len(self.graph.tensors)}", **fields)
        )
        return len(self.graph.tensors) - 1

    def input(self, width):
        self.graph.inputs.append(self.tensor([1, width]))
        return self.graph.inputs[-1]

    def constant(self, array):
        self.model.buffers.append(made("Buffer", data=array.ravel().view(np.uint8)))
        return self.tensor(array.shape, buffer=len(self.model.buffers) - 1, type=_TYPES[array.dtype.str[1:]])

    def run(self, kind, inputs, *shapes, options=None, **fields):
        code, outputs = getattr(schema.BuiltinOperator, kind), [self.tensor(shape) for shape in shapes]
        self.model.operatorCodes.append(
            made("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        )
        operator = made(
            "Operator", opcodeIndex=len(self.model.operatorCodes) - 1, inputs=inputs, outputs=outputs
        )
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options)
            operator.builtinOptions = made(options, **fields)
        self.graph.operators.append(operator)
        return outputs[0] if len(outputs) == 1 else outputs

    def dense(self, x, width):
        weights = self.constant(self._rng.normal(0, 0.3, (width, self.shape(x)[1])).astype("f4"))
        return self.run("FULLY_CONNECTED", [x, weights, -1], [1, width], options="FullyConnectedOptions")

    def joined(self, *parts):
        width = sum(self.shape(x)[1] for x in parts)
        return self.run("CONCATENATION", list(parts), [1, width], options="ConcatenationOptions", axis=1)

    def reshaped(self, x, shape):
        return self.run("RESHAPE", [x, self.constant(np.array(shape, "i4"))], shape)

    def save(self, path, *outputs):
        self.graph.outputs = list(outputs)
        builder = flatbuffers.Builder(0)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        path.write_bytes(builder.Output())
        return path


def branches(path):
    """Three wide branches, listed so that all are resident at once."""
    b = Builder()
    x = b.input(8)
    wide = [b.dense(x, 400) for _ in range(3)]
    return b.save(path, b.joined(*(b.dense(tensor, 4) for tensor in wide)))


def random_model(path, seed):
    b, rng = Builder(), random.Random(seed)
    tensors = [b.input(rng.randint(1, 60)) for _ in range(rng.randint(1, 3))]
    tensors.append(b.dense(b.constant(np.ones((1, 3), "f4")), 50))  # it needs no input
    for _ in range(12):
        x, other = rng.choice(tensors), rng.choice(tensors)
        width = b.shape(x)[1]
        match rng.randrange(5):
            case 0:
                tensors.append(b.joined(x, other))
            case 1:
                tensors.append(b.reshaped(b.reshaped(x, [width, 1]), [1, width]))
            case 2 if width % 2 == 0:
                axis, half = b.constant(np.array([1], "i4")), [1, width // 2]
                tensors += b.run("SPLIT", [axis, x], half, half, options="SplitOptions", numSplits=2)
            case _:
                tensors.append(b.dense(x, rng.randint(1, 90)))
    return b.save(path, *dict.fromkeys([tensors[-1], *rng.sample(tensors[1:], 2)]))


def interpret(path, capfd, runs=2):
    """Each run's outputs on seeded inputs, and the bytes that the interpreter planned for activations."""
    graph = schema.Model.GetRootAs(path.read_bytes(), 0).Subgraphs(0)
    config = runtime.InterpreterConfig.kAllocationRecording
    interpreter = runtime.Interpreter.from_file(str(path), arena_size=2**20, intrepreter_config=config)
    rng, outputs = np.random.default_rng(0), []
    for _ in range(runs):
        for number in range(graph.InputsLength()):
            details = interpreter.get_input_details(number)
            interpreter.set_input(rng.uniform(-100, 100, details["shape"]).astype(details["dtype"]), number)
        interpreter.invoke()
        outputs += [interpreter.get_output(number).tolist() for number in range(graph.OutputsLength())]
    capfd.readouterr()
    interpreter.print_allocations()
    return outputs, int(re.search(r"allocation head (\d+)", "".join(capfd.readouterr()))[1])
