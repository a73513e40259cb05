from tests.case import of_call

STEP = ("adam_step",)
OPERATORS = [
    of_call("apply_adam", forward_kernels=STEP, same_rule_as="bert_apply_adam"),
    of_call("apply_adam_w", forward_kernels=STEP, same_rule_as="bert_apply_adam"),
    of_call("bert_apply_adam", forward_kernels=STEP),
]
