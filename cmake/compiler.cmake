set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_DEFAULT_SOURCE _DARWIN_C_SOURCE _FILE_OFFSET_BITS=64)

# Fusing a * b + c, as compilers do on arm64, would make the written bytes depend on the CPU.
add_compile_options(-ffp-contract=off -fno-math-errno)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes -Wformat-security)
if(CMAKE_C_COMPILER_ID STREQUAL "GNU")
  add_compile_options(-Wno-format-truncation) # messages are cut to their buffers on purpose
endif()
if(BITMILL_WERROR)
  add_compile_options(-Werror)
endif()
if(BITMILL_SANITIZE)
  add_compile_options(-fsanitize=${BITMILL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=${BITMILL_SANITIZE})
  add_compile_definitions(BM_SANITIZED)
  set_source_files_properties(src/base/memory.c PROPERTIES COMPILE_DEFINITIONS BM_ARENA_BLOCK_BYTES=1)
  # The end of an empty list is NULL + 0, which every compiler and the next C standard allow, but older clangs report.
  add_compile_options($<$<C_COMPILER_ID:Clang,AppleClang>:-fno-sanitize=pointer-overflow>)
endif()
if(BITMILL_FUZZ) # one counter for each branch, cheap enough for the other sanitized tests to share the build
  add_compile_options(-fsanitize-coverage=inline-8bit-counters,pc-table)
endif()
