# Copies the ELF object FROM to TO, and adds SUFFIX to each symbol that the linker could merge with
# another object's. An inline function of std or xsimd that was compiled here, with instructions
# that not every CPU has, can then not stand in for anyone else's copy.
execute_process(COMMAND ${NM} --defined-only --portability ${FROM} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
# Weak, unique, and the names of groups of sections.
string(REGEX MATCHALL "(^|\n)_Z[^ \n]+ [WVun]" symbols "${listing}")
list(TRANSFORM symbols REPLACE "^\n?([^ ]+) .$" "\\1 \\1${SUFFIX}\n")
list(REMOVE_DUPLICATES symbols)
file(WRITE ${TO}.names ${symbols})
execute_process(COMMAND ${OBJCOPY} --redefine-syms=${TO}.names ${FROM} ${TO}
                COMMAND_ERROR_IS_FATAL ANY)
