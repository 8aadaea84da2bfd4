kiln_part(cpu .)
