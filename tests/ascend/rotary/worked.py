from tests.ascend.worked import Worked, half, int64


def head(*values):
    return half(values, 1, 1, 1, len(values))


ONES, ZEROS = head(1, 1, 1, 1), head(0, 0, 0, 0)
LATENT = {"kv": head(-3, 1, 2, 3, 4), "gamma": half([2]), "cos": ONES, "sin": ZEROS}
K_CACHE, CKV_CACHE = [0, 0, 0, 0, 1, 3, 2, 4], [0, -2]
WORKED = [
    Worked(
        "npu_mrope",
        {"positions": int64([0]), "query": half([[1, 2, 3, 4, 5, 6]]), "key": half([[1, 2, 3]])}
        | {"cos_sin_cache": half([[0, 1]]), "head_size": 3, "mrope_section": [0, 0, 0]},
        [half([[-2, 1, 3, -5, 4, 6]]), half([[-2, 1, 3]])],
    ),
    Worked(  # Only the second angle reads the second position, which turns it.
        "npu_mrope",
        {"positions": int64([[0], [1], [0]]), "head_size": 6, "mrope_section": [1, 1, 1]}
        | dict.fromkeys(["query", "key"], half([[1, 2, 3, 4, 5, 6]]))
        | {"cos_sin_cache": half([[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]])}
        | {"rotary_mode": "interleave"},
        [half([[1, 2, -4, 3, 5, 6]])] * 2,
    ),
    Worked(
        "npu_apply_rotary_pos_emb",
        {"query": head(1, 2, 3, 4), "key": head(5, 6, 7, 8), "cos": ZEROS, "sin": ONES},
        [head(-3, -4, 1, 2), head(-7, -8, 5, 6)],
    ),
    Worked(
        "npu_interleave_rope",
        {"x": head(1, 2, 3, 4), "cos": ONES, "sin": ZEROS},
        [head(1, 3, 2, 4)],
        fits_a_card=False,
    ),
    Worked(
        "npu_interleave_rope",
        {"x": head(1, 2, 3, 4), "cos": ZEROS, "sin": ONES},
        [head(-2, -4, 1, 3)],
        fits_a_card=False,
    ),
    Worked(
        "npu_kv_rmsnorm_rope_cache",
        {**LATENT, "index": int64([1]), "cache_mode": "PA", "is_output_kv": True}
        | {"k_cache": half([0] * 8, 1, 2, 1, 4), "ckv_cache": half([0, 0], 1, 2, 1, 1)},
        [half(K_CACHE, 1, 2, 1, 4), half(CKV_CACHE, 1, 2, 1, 1), head(1, 3, 2, 4), head(-2)],
        fits_a_card=False,
    ),
    Worked(
        "npu_kv_rmsnorm_rope_cache",
        {**LATENT, "index": int64([[1]]), "is_output_kv": True}
        | {"k_cache": half([0] * 8, 1, 1, 2, 4), "ckv_cache": half([0, 0], 1, 1, 2, 1)},
        [half(K_CACHE, 1, 1, 2, 4), half(CKV_CACHE, 1, 1, 2, 1), ZEROS, head(0)],
        fits_a_card=False,
    ),
]

IN_PLACE = {
    "positions": int64([[0]]),
    "query": half([[1, 2, 3, 4]]),
    "key": half([[0] * 4 + [1, 2, 3, 4]]),
}
IN_PLACE |= {"head_size": 4, "cos_sin_cache": half([[0, 0, 1, 1]])}
WORKED += [
    Worked(
        "_npu_rotary_embedding",
        {**IN_PLACE, "is_neox_style": is_neox_style},
        [half([turned]), half([[0] * 4 + turned])],
    )
    for is_neox_style, turned in [(True, [-3, -4, 1, 2]), (False, [-2, 1, -4, 3])]
]
