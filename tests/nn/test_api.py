"""All the topics share one launch, because starting the ranks costs more than most topics."""

from tests.nn.cases import (
    batch_norm,
    batches,
    buckets,
    closing,
    conversion,
    coupled_losses,
    double_buffering,
    drift,
    loading,
    logical_ranks,
    loops,
    models,
    overlap,
    parameters,
    pitfalls,
    random_streams,
    replicas,
    sharded_gradients,
    sharding,
    specification,
    steady_steps,
    streams,
    unusual_optimizers,
    wire_dtype,
)
from tests.support.oracle import suite_of

suite = suite_of(
    __file__,
    *(batches, loading, parameters, loops, batch_norm, conversion, models, replicas, pitfalls),
    *(sharding, sharded_gradients, wire_dtype, overlap, buckets, double_buffering, streams),
    *(coupled_losses, drift, unusual_optimizers, specification, logical_ranks, closing),
    *(steady_steps, random_streams),
)

test_case, test_case_on_gpu = suite.tests()
