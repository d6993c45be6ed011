# The transport between ranks is a library of its own, which src/base/team.c loads. So nothing else depends on MPI.
find_package(MPI 3 REQUIRED COMPONENTS C)
add_library(bitmill_mpi MODULE src/mpi/transport.c)
set_target_properties(bitmill_mpi PROPERTIES OUTPUT_NAME bitmill-mpi)
target_include_directories(bitmill_mpi PRIVATE include src)
target_link_libraries(bitmill_mpi PRIVATE MPI::MPI_C)
add_dependencies(bitmill_command bitmill_mpi)
bitmill_install_module(bitmill_mpi)
