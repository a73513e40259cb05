import numpy as np

from tests.ascend.worked import Worked, int32, single

LOGITS = single(np.log([[0.1, 0.2, 0.3, 0.4]]))
HALF_OF_IT = {"logits": LOGITS, "p": single([0.5])}


def last(count):
    return [single(np.where(np.arange(4) >= 4 - count, LOGITS, -np.inf))]


WORKED = [
    Worked("npu_top_k_top_p", HALF_OF_IT, last(2)),
    Worked("npu_top_k_top_p", {**HALF_OF_IT, "k": int32([2])}, last(1)),
    Worked(
        "npu_top_k_top_p",
        {"logits": single([[2, 1, 2, 3]]), "k": int32([2])},
        [single([[2, -np.inf, 2, 3]])],
    ),
]
