"""Orders other than the given one."""

import heapq

from remat_opt.core.problem import Problem


def list_order(problem: Problem) -> list[int]:
    """Mesh TensorFlow's rule: of the ready operations, run the one that frees most bytes net of its results.

    Ties go by the given order, which run-once operations keep among themselves.
    """
    count, size = problem.operation_count, problem.size
    readers: list[set[int]] = [set() for _ in size]  # those yet to run; the end reads the outputs
    for operation, tensors in enumerate(problem.inputs):
        for tensor in tensors:
            readers[tensor].add(operation)
    waits_for = [{problem.producer[tensor] for tensor in problem.inputs[v]} for v in range(count)]
    once = [v for v in range(count) if not problem.arrays.recomputable[v]]
    for index in range(1, len(once)):
        waits_for[once[index]].add(once[index - 1])
    unblocks: list[list[int]] = [[] for _ in range(count)]
    for operation, parents in enumerate(waits_for):
        for parent in parents:
            unblocks[parent].append(operation)

    def entry(operation: int) -> tuple[int, int]:
        freed = sum(size[tensor] for tensor in problem.inputs[operation] if len(readers[tensor]) == 1)
        return sum(size[tensor] for tensor in problem.results[operation]) - freed, operation

    ready = sorted(entry(operation) for operation in range(count) if not waits_for[operation])
    order: dict[int, None] = {}
    while ready:
        operation = heapq.heappop(ready)[1]
        if operation in order:  # it was queued again when it became a tensor's last reader
            continue
        order[operation] = None
        affected = set(unblocks[operation])
        for child in affected:
            waits_for[child].discard(operation)
        for tensor in problem.inputs[operation]:
            readers[tensor].discard(operation)
            if len(readers[tensor]) == 1:
                affected |= readers[tensor] - {count}
        for other in affected:
            if not waits_for[other]:
                heapq.heappush(ready, entry(other))
    return list(order)
