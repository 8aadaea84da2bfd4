kiln_part(cuda .)
