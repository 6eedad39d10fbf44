import tracemalloc

import pytest

from ftrl_stream.serving.protocol import MAX_INSTANCES, Refusal, parse_query


def test_a_flood_of_tiny_instances_is_refused_in_less_memory_than_its_body():
    most = b'{"instances":[' + b",".join([b'{"a":"%s"}' % (b"x" * 200)] * MAX_INSTANCES) + b"]}"
    assert len(parse_query(most)[0]) == MAX_INSTANCES
    flood = b'{"instances":[' + b"0," * 2**21 + b"0]}"
    tracemalloc.start()
    with pytest.raises(Refusal) as refused:
        parse_query(flood)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert refused.value.status == 413
    assert peak_bytes < len(flood)
