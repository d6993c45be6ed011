# Nothing reads floating-point exception flags. Saying so changes no value, and lets loops with a choice in them be
# vectorised.
add_compile_options(-fno-trapping-math)
