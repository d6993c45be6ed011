/* Makes a 4-bit model for MLX with the installed library.
 *
 *     cc quantize.c $(pkg-config --cflags --libs bitmill) -o quantize
 *     ./quantize HuggingFaceTB/SmolLM2-135M-Instruct out */
#include <bitmill.h>

#include <stdio.h>

static void show(const bitmill_event *event, void *user) {
    (void)user;
    if (event->kind == BITMILL_EVENT_NOTE || event->kind == BITMILL_EVENT_WARNING)
        fprintf(stderr, "%s\n", event->text);
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: quantize MODEL OUT\n", stderr);
        return 2;
    }
    bitmill_job *job = bitmill_job_new();
    if (!job)
        return 1;
    bitmill_job_listen(job, show, NULL);
    bitmill_job_set(job, "format", "mlx");
    bitmill_job_set(job, "bits", "4");
    bitmill_status status = bitmill_quantize(job, argv[1], argv[2]); /* fails too if an option was refused */
    if (status == BITMILL_OK)
        fputs(bitmill_job_summary(job), stdout);
    else
        fprintf(stderr, "%s\n", bitmill_job_error(job));
    bitmill_job_free(job);
    return status != BITMILL_OK;
}
