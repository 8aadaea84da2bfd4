kiln_part(reference .)
