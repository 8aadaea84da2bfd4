kiln_part(reference .)
# Integers wrap, and no product is fused into a sum, so the oracle's bits are the same on every machine.
target_compile_options(kiln_reference PRIVATE -O2 -fwrapv -ffp-contract=off)
