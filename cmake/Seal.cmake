# Links the ELF objects and archives FROM into the one object TO, in which only the symbols that the
# file NAMES lists are global. So nothing else in it can clash with a program's own copy of kvattn
# or of the C++ runtime, or stand in for that copy.
execute_process(COMMAND ${LD} -r -o ${TO} ${FROM} COMMAND_ERROR_IS_FATAL ANY)

# objcopy cannot make g++'s "unique" symbols local, but it can make them weak first.
execute_process(COMMAND ${NM} --defined-only --portability ${TO} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+ u " unique "${listing}")
if(unique)
  list(TRANSFORM unique REPLACE " u $" "\n")
  file(WRITE ${TO}.unique ${unique})
  execute_process(COMMAND ${OBJCOPY} --weaken-symbols=${TO}.unique ${TO} COMMAND_ERROR_IS_FATAL ANY)
endif()

# A linker would drop a group of sections for another object's group of the same name.
execute_process(COMMAND ${OBJCOPY} --remove-section=.group --keep-global-symbols=${NAMES} ${TO}
                COMMAND_ERROR_IS_FATAL ANY)
