// usage: mpi-latency SECONDS
//
// Times a 64-byte ping-pong and a 64 KiB all-reduce between two ranks, each for SECONDS, and prints the medians.

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum { PING_INTS = 16, REDUCE_INTS = 16384, WARM_UP = 5, FEWEST = 20, MOST = 1 << 20 };

static int rank, out[REDUCE_INTS], in[REDUCE_INTS];

// Each step takes rank 0's wish to go on, and returns it on both ranks.
static bool ping_pong(bool more)
{
	out[0] = more;
	if (rank == 0)
		MPI_Send(out, PING_INTS, MPI_INT, 1, 0, MPI_COMM_WORLD);
	MPI_Recv(in, PING_INTS, MPI_INT, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	if (rank == 1)
		MPI_Send(in, PING_INTS, MPI_INT, 0, 0, MPI_COMM_WORLD);
	return in[0];
}

static bool all_reduce(bool more)
{
	out[0] = rank == 0 && more;
	MPI_Allreduce(out, in, REDUCE_INTS, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	return in[0];
}

static int ascending(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;
	return (x > y) - (x < y);
}

static void measure(const char *name, bool (*step)(bool), double seconds)
{
	static double took[MOST];
	for (int i = 0; i < WARM_UP; i++)
		step(true);
	int n = 0;
	double start = MPI_Wtime(), last = start;
	for (bool more = true; more; n++) {
		more = step(n < FEWEST || (n + 1 < MOST && last - start < seconds));
		double now = MPI_Wtime();
		took[n] = now - last;
		last = now;
	}
	qsort(took, n, sizeof *took, ascending);
	if (rank == 0)
		printf("%s: %d times, median %.2f us\n", name, n, took[n / 2] * 1e6);
}

int main(int argc, char **argv)
{
	if (argc != 2) {
		fputs("usage: mpi-latency SECONDS\n", stderr);
		return 2;
	}
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	measure("ping-pong", ping_pong, atof(argv[1]));
	measure("all-reduce", all_reduce, atof(argv[1]));
	return MPI_Finalize();
}
