from npujax import compat, reference
from tests.case import Case

LIMIT, OPTIONS = {"max_norm": 1}, {"indices": [0, -1, 0], "norm_type": 2}


def renorm(input, **arguments):
    return reference.embedding_renorm(input, **arguments)


ASCEND = [Case(compat.embedding_renorm_, renorm, {"input": "t,5"}, LIMIT, OPTIONS)]
