# A stand-in for the CUDA back end, under its file name. Tests put this folder in LD_LIBRARY_PATH.
add_library(bitmill_sealed MODULE sealed.c)
set_target_properties(bitmill_sealed PROPERTIES OUTPUT_NAME bitmill-cuda)
target_include_directories(bitmill_sealed PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(bitmill_sealed PRIVATE bitmill bitmill_dependencies)
