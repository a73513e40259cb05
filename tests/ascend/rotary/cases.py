from npujax import compat, reference
from tests.case import Case


def npu_rotary_mul(self, r1, r2, rotary_mode, rotate):
    cos, sin = r1.astype(self.dtype), r2.astype(self.dtype)
    return reference.rotary_mul(self, cos, sin, interleaved=rotary_mode == "interleave")


X, TABLE = "t,2,6", "t,1,6"
ASCEND = [Case(compat.npu_rotary_mul, npu_rotary_mul, {"self": X, "r1": TABLE, "r2": TABLE})]
