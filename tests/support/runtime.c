/* Runs a network from plan.h alone: inputs.bin in, outputs.bin out. Valid as C99 and as C++.
   Every kernel works on real numbers, so one serves floats and quantised integers alike. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan.h"

static uint8_t arena[REMAT_ARENA_SIZE + 1], fixed[REMAT_FIXED_SIZE + 1], storage[REMAT_STORAGE_SIZE + 1];
static const remat_call *call;

static uint8_t *writable(const remat_argument *x) {
    return (x->value->home == REMAT_IN_ARENA ? arena : fixed) + x->offset;
}

/* The product of the axes from `first` on. */
static long span(const remat_argument *x, int first) {
    long count = 1;
    for (int axis = first; axis < x->value->rank; axis++) count *= (long)x->value->shape[axis];
    return count;
}

static long dim(const remat_argument *x, int axis) {
    return (long)x->value->shape[axis < 0 ? axis + x->value->rank : axis];
}

static long channel(const remat_argument *x, long i) {
    return x->value->scale_count > 1 ? i / span(x, x->value->axis + 1) % (long)x->value->scale_count : 0;
}

static double get(const remat_argument *x, long i) {
    const uint8_t *data = x->value->home == REMAT_IN_WEIGHTS ? remat_weights.bytes + x->offset : writable(x);
    float real;
    int32_t whole;
    if (x->value->type == REMAT_TYPE_FLOAT32) {
        memcpy(&real, data + 4 * i, 4);
        return real;
    }
    if (x->value->type == REMAT_TYPE_INT32) memcpy(&whole, data + 4 * i, 4);
    else whole = (int8_t)data[i];
    return (double)(whole - x->value->zero_points[channel(x, i)]) * x->value->scales[channel(x, i)];
}

static const remat_attribute *attribute(const char *name) {
    for (uint32_t k = 0; k < call->attribute_count; k++)
        if (!strcmp(call->attributes[k].name, name)) return &call->attributes[k];
    return NULL;
}

static long integer(const char *name, int k) {
    return (long)attribute(name)->integers[k];
}

static void put(const remat_argument *y, long i, double number) {
    if (attribute("output_min")) number = fmax(number, attribute("output_min")->reals[0]);
    if (attribute("output_max")) number = fmin(number, attribute("output_max")->reals[0]);
    if (y->value->type == REMAT_TYPE_FLOAT32) {
        float real = (float)number;
        memcpy(writable(y) + 4 * i, &real, 4);
    } else {
        number = rint(number / y->value->scales[0]) + (double)y->value->zero_points[0];
        writable(y)[i] = (uint8_t)(int8_t)fmin(fmax(number, -128), 127);
    }
}

static int has_input(uint32_t k) {
    return k < call->input_count && call->inputs[k].value->home != REMAT_ABSENT;
}

static double convolved(long i) {
    const remat_argument *x = call->inputs, *w = x + 1, *y = call->outputs;
    long out = i / span(y, 2);
    double sum = has_input(2) ? get(x + 2, out) : 0;
    for (long k = 0; k < span(w, 1); k++) {
        long row = i / dim(y, 3) % dim(y, 2) * integer("strides", 0) - integer("pads", 0);
        long column = i % dim(y, 3) * integer("strides", 1) - integer("pads", 1);
        row += k / dim(w, 3) % dim(w, 2);
        column += k % dim(w, 3);
        if (row >= 0 && row < dim(x, 2) && column >= 0 && column < dim(x, 3))
            sum += get(x, k / span(w, 2) * span(x, 2) + row * dim(x, 3) + column) * get(w, out * span(w, 1) + k);
    }
    return sum;
}

static double multiplied(long i) {
    const remat_argument *x = call->inputs, *w = x + 1;
    long width = dim(call->outputs, -1), depth = dim(x, -1), column = i % width;
    int is_transposed = attribute("transB") && integer("transB", 0);
    double sum = has_input(2) ? get(x + 2, column) : 0;
    for (long k = 0; k < depth; k++)
        sum += get(x, i / width * depth + k) * get(w, is_transposed ? column * depth + k : k * width + column);
    return sum;
}

static int is(const char *name) {
    return !strcmp(remat_operator_names[call->op], name);
}

/* Element i of the result. The batch is 1, and a Concat or a Split is along the next axis. */
static double element(long i) {
    const remat_argument *x = call->inputs;
    if (is("Conv")) return convolved(i);
    if (is("Gemm") || is("MatMul")) return multiplied(i);
    if (is("Relu")) return fmax(get(x, i), 0);
    if (is("Tanh")) return tanh(get(x, i));
    if (is("LeakyRelu")) return get(x, i) * (get(x, i) < 0 ? attribute("alpha")->reals[0] : 1);
    if (is("Clip")) return fmin(has_input(1) ? fmax(get(x, i), get(x + 1, 0)) : get(x, i), get(x + 2, 0));
    if (is("Add")) return get(x, i) + get(x + 1, i % span(x + 1, 0));
    if (is("Sub")) return get(x, i) - get(x + 1, i % span(x + 1, 0));
    if (is("Mul")) return get(x, i) * get(x + 1, i % span(x + 1, 0));
    if (is("Split") || is("Identity") || is("QuantizeLinear") || is("DequantizeLinear")) return get(x, i);
    if (!is("Concat")) exit(2);
    for (; i >= span(x, 0); x++) i -= span(x, 0);
    return get(x, i);
}

int main(void) {
    FILE *file = fopen("inputs.bin", "rb");
    for (uint32_t k = 0; k < REMAT_INPUT_COUNT; k++)
        if (!fread(writable(&remat_inputs[k]), remat_inputs[k].value->size, 1, file)) return 1;
    for (uint32_t k = 0; k < REMAT_STEP_COUNT; k++) {
        const remat_step *step = &remat_steps[k];
        long done = 0;
        call = &remat_calls[k];
        for (uint32_t j = 0; j < call->output_count; j++)
            for (long i = 0; i < span(call->outputs + j, 0); i++) put(call->outputs + j, i, element(done++));
        if (step->action == REMAT_PAGE_OUT) memcpy(storage + step->storage_offset, arena + step->offset, step->size);
        if (step->action == REMAT_PAGE_IN) memcpy(arena + step->offset, storage + step->storage_offset, step->size);
        if (step->action == REMAT_FREE) memset(arena + step->offset, 127, step->size);
    }
    file = fopen("outputs.bin", "wb");
    for (uint32_t k = 0; k < REMAT_OUTPUT_COUNT; k++) {
        puts(remat_outputs[k].value->name);
        fwrite(writable(&remat_outputs[k]), remat_outputs[k].value->size, 1, file);
    }
    return fclose(file);
}
