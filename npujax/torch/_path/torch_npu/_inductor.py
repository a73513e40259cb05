"""On a card, importing this gives Inductor a code generator. Here `npu` graphs run eagerly."""
