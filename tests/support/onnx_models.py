"""ONNX models from text, and what onnxruntime makes of them."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def build(text, opset=18, functions="", **weights):
    """From ONNX's text format. Each weight is a shape of floats, or an array."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "mine" : 1, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g {text.replace('=> (y)', '=> (float[] y)')} {functions}")
    rng = np.random.default_rng(0)
    for name, weight in weights.items():
        array = rng.normal(0, 0.3, weight).astype("f4") if isinstance(weight, tuple) else np.asarray(weight)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def run(model, **inputs):
    """Every tensor that the model makes, by name, with no node fused."""
    import onnxruntime

    whole = onnx.ModelProto()
    whole.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del whole.graph.output[:]
    whole.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(whole.SerializeToString(), options)
    return dict(zip(names, session.run(names, inputs), strict=True))


def quantise(path, inputs, form="QDQ", **options):
    """By onnxruntime's own quantiser, to int8, beside `path`."""
    from onnxruntime import quantization as q

    class Samples(q.CalibrationDataReader):
        rest = iter([inputs])

        def get_next(self):
            return next(self.rest, None)

    result = path.with_name(f"{form}.onnx")
    if form == "QDQ":
        options["op_types_to_quantize"] = [node.op_type for node in onnx.load(path).graph.node]
    kind = q.QuantType.QInt8 if form == "QDQ" else q.QuantType.QUInt8
    q.quantize_static(
        path, result, Samples(), quant_format=q.QuantFormat[form], activation_type=kind, **options
    )
    return result


def with_integer_ends(model):
    """Without the QuantizeLinear on each input and the DequantizeLinear on each output."""
    graph = model.graph
    for ends, own, other in ((graph.input, "input", "output"), (graph.output, "output", "input")):
        for end in ends:
            (node,) = (x for x in graph.node if getattr(x, own)[0] == end.name)
            end.name, end.type.tensor_type.elem_type = getattr(node, other)[0], onnx.TensorProto.INT8
            graph.node.remove(node)
    return model


# A skip over a wide middle, which is cheaper to make again than to hold.
NETWORK = """(float[1, 2, 8, 8] image, float[1, 8, 8, 8] bias) => (float[1, 5] y, float[1, 4, 4, 4] side) {
    a = Conv<pads=[1, 1, 1, 1]>(image, w1, b1)
    skip = LeakyRelu<alpha=0.2>(a)
    wide = Conv<pads=[1, 1, 1, 1]>(skip, w2)
    active = Relu(wide)
    narrow = Conv(active, w3)
    d = Sub(narrow, skip)
    e = Sub(bias, d)
    f = Concat<axis=1>(e, d, e)
    g = Conv<strides=[2, 2]>(f, w4)
    side, h = Split<axis=1, num_outputs=2>(g)
    flat = Flatten(h)
    t = Tanh(flat)
    y = Gemm<transB=1>(t, w5, b5) }"""
WEIGHTS = {
    "w1": (8, 2, 3, 3),
    "b1": (8,),
    "w2": (40, 8, 3, 3),
    "w3": (8, 40, 1, 1),
    "w4": (8, 24, 1, 1),
    "w5": (5, 64),
    "b5": (5,),
}


def network_inputs():
    rng = np.random.default_rng(1)
    return {
        "image": rng.normal(size=(1, 2, 8, 8)).astype("f4"),
        "bias": rng.normal(size=(1, 8, 8, 8)).astype("f4"),
    }
