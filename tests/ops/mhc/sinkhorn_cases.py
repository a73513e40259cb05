import npujax
from npujax import compat, reference
from tests.case import Case

LOGITS, EPS, FEW = {"x": "t,3,3"}, {"eps": 0.125}, {"num_iters": 3}


def npu_mhc_sinkhorn(out_flag, **arguments):
    """The two buffers are left out, as None. `test_sinkhorn.py` checks them."""
    return reference.mhc_sinkhorn(**arguments), None, None


OPERATORS = [
    Case(
        npujax.mhc_sinkhorn,
        reference.mhc_sinkhorn,
        LOGITS,
        EPS,
        FEW,
        forward_kernels=("sinkhorn_forward",),
        backward_kernels=("sinkhorn_backward",),
    )
]
ASCEND = [Case(compat.npu_mhc_sinkhorn, npu_mhc_sinkhorn, LOGITS, EPS, FEW | {"out_flag": 1})]
