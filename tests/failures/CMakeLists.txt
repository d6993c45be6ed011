# The library's calls reach failing.c through the linker, and every allocation in the process through glibc's rule that a
# program may bring its own malloc. So the library itself holds no hook.
add_executable(failure_tool failure_tool.c failing.c made.c ${PROJECT_SOURCE_DIR}/src/base/memory.c)
target_compile_definitions(failure_tool PRIVATE BM_ARENA_BLOCK_BYTES=1)
target_include_directories(failure_tool PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/unit)
target_link_libraries(failure_tool PRIVATE bitmill bitmill_dependencies)
foreach(name open64 pread64 read pwrite64 ftruncate64 fsync rename unlink mkdir opendir closedir mkdtemp mkstemp64 pthread_create)
  target_link_options(failure_tool PRIVATE LINKER:--wrap=${name})
endforeach()
