/* Runs the steps of plan.h on a real arena, and fails if a live tensor ever loses a byte.
   graph.h comes from the graph alone: SIZES, WORKSPACES and IS_OUTPUT. Valid as C99 and as C++. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graph.h"
#include "plan.h"
#include "plan.h"

static unsigned char arena[REMAT_ARENA_SIZE + 1], storage[REMAT_STORAGE_SIZE + 1];
static unsigned char *live[REMAT_TENSOR_COUNT];

static void require(int condition, const char *fault) {
    if (!condition) {
        fputs(fault, stderr);
        exit(1);
    }
}

static unsigned char *at(size_t offset, size_t size) {
    require(offset % REMAT_ALIGNMENT == 0, "not aligned");
    require(offset + size < sizeof arena, "outside the arena");
    return arena + offset;
}

static unsigned char content(size_t tensor, size_t byte) {
    return (unsigned char)((tensor * 37 + byte * 11) % 251);
}

static void require_intact(void) {
    size_t tensor, byte;
    for (tensor = 0; tensor < REMAT_TENSOR_COUNT; tensor++)
        for (byte = 0; live[tensor] && byte < SIZES[tensor]; byte++)
            require(live[tensor][byte] == content(tensor, byte), "a live tensor was overwritten");
}

static void compute(const remat_step *step) {
    const remat_operand *operand = &remat_operands[step->first_operand];
    size_t i, byte;
    for (i = 0; i < step->input_count; i++, operand++) {
        require(live[operand->tensor] == at(operand->offset, 0), "an input is elsewhere");
        printf(" <%u", (unsigned)operand->tensor);
    }
    for (i = 0; i < step->result_count; i++, operand++) {
        unsigned char *result = at(operand->offset, SIZES[operand->tensor]);
        int is_second_copy = live[operand->tensor] != NULL;
        for (byte = 0; byte < SIZES[operand->tensor]; byte++)
            result[byte] = is_second_copy ? 254 : content(operand->tensor, byte);
        if (!is_second_copy) live[operand->tensor] = result;
        printf(" >%u", (unsigned)operand->tensor);
    }
    require(step->size == WORKSPACES[step->tensor], "a wrong workspace");
    memset(at(step->offset, step->size), 255, step->size);
}

static void free_or_page(const remat_step *step) {
    unsigned char *block = at(step->offset, step->size);
    require(step->size == SIZES[step->tensor], "a wrong size");
    require(live[step->tensor] == (step->action == REMAT_PAGE_IN ? NULL : block), "a wrong block");
    if (step->action == REMAT_FREE) {
        memset(block, 253, step->size);
        live[step->tensor] = NULL;
        return;
    }
    require(step->storage_offset + step->size < sizeof storage, "outside the storage");
    if (step->action == REMAT_PAGE_OUT) {
        memcpy(storage + step->storage_offset, block, step->size);
    } else {
        memcpy(block, storage + step->storage_offset, step->size);
        live[step->tensor] = block;
    }
}

int main(void) {
    size_t i;
    for (i = 0; i < REMAT_STEP_COUNT; i++) {
        const remat_step *step = &remat_steps[i];
        const char *action = step->action == REMAT_COMPUTE    ? "compute"
                             : step->action == REMAT_FREE     ? "free"
                             : step->action == REMAT_PAGE_OUT ? "page_out"
                                                              : "page_in";
        printf("%s %u", action, (unsigned)step->tensor);
        if (step->action == REMAT_COMPUTE) compute(step);
        else free_or_page(step);
        require_intact();
        puts("");
    }
    for (i = 0; i < REMAT_TENSOR_COUNT; i++) {
        require(live[i] || !IS_OUTPUT[i], "an output is gone");
        require(remat_sizes[i] == SIZES[i], "a wrong size");
    }
    return 0;
}
