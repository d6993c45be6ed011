# The targets compile in every build, for the warnings and the linter. Only clang can link them into a fuzzer.
add_library(fuzz_targets OBJECT archive.c families.c fuzzer.c mutator.c targets.c)
target_include_directories(fuzz_targets PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests/unit)
target_link_libraries(fuzz_targets PUBLIC bitmill bitmill_dependencies)

if(BITMILL_FUZZ)
  target_compile_options(fuzz_targets PRIVATE -fno-sanitize-coverage=inline-8bit-counters,pc-table)
  add_executable(fuzzer)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer LINKER:--wrap=bm_family_for,--wrap=bm_family_free)
endif()
