from tests.ascend.worked import Worked, single

WORKED = [
    Worked("npu_clipped_swiglu", {"x": single([1, 2, 9, -9])}, [single([2.53739, -41.99972])]),
    Worked(
        "npu_clipped_swiglu",
        {"x": single([[1, 9], [2, -9]]), "dim": 0, "interleaved": False},
        [single([[2.53739, -41.99972]])],
    ),
]
