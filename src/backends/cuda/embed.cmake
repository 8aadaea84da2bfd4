# Writes every .cuh file below ROOT to OUTPUT, as the rows of a table of paths and texts.
file(GLOB_RECURSE files RELATIVE ${ROOT} ${ROOT}/*.cuh)
set(rows "")
foreach(name IN LISTS files)
  file(READ ${ROOT}/${name} text)
  string(APPEND rows "{\"${name}\", R\"kiln_cuh(${text})kiln_cuh\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${rows}")
