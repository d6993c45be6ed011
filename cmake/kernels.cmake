# Nothing reads floating-point exception flags. Saying so changes no value, and lets loops with a choice in them be
# vectorised.
add_compile_options(-fno-trapping-math)

# Only these files use wider instructions, and they run only after the CPU has been asked.
set(BITMILL_AVX2_FLAGS -mavx2 -mfma -mf16c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(BITMILL_X86 ON)
  set_source_files_properties(src/kernels/avx2.c PROPERTIES COMPILE_OPTIONS "${BITMILL_AVX2_FLAGS}")
  set_source_files_properties(src/kernels/avx512.c PROPERTIES COMPILE_OPTIONS "${BITMILL_AVX2_FLAGS};-mavx512f;-mavx512bw")
endif()
