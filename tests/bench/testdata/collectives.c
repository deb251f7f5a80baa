// usage: mpirun -n N collectives
//
// Prints the median time, in microseconds, of a 64 KiB all-reduce, a barrier, and an all-to-all of 4 KiB
// for each pair. With two ranks it also prints that of one way of a ping-pong, of 64 B and of 1 MiB.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;
static char out[1 << 20], in[1 << 20];

static void ping_pong(int size)
{
	if (rank == 0)
		MPI_Send(out, size, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
	MPI_Recv(in, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
	if (rank == 1)
		MPI_Send(in, size, MPI_BYTE, 0, 0, MPI_COMM_WORLD);
}

static void all_reduce(int size)
{
	MPI_Allreduce(out, in, size / (int)sizeof(int), MPI_INT, MPI_SUM, MPI_COMM_WORLD);
}

static void barrier(int size)
{
	(void)size;
	MPI_Barrier(MPI_COMM_WORLD);
}

static void all_to_all(int size)
{
	MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
}

static int ascending(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

// A tenth as many steps come first, and are not counted.
static void measure(const char *name, void (*step)(int size), int size, int times)
{
	double *took = calloc(times, sizeof *took);
	if (!took)
		MPI_Abort(MPI_COMM_WORLD, 1);
	for (int i = -times / 10; i < times; i++) {
		double start = MPI_Wtime();
		step(size);
		if (i >= 0)
			took[i] = MPI_Wtime() - start;
	}
	qsort(took, times, sizeof *took, ascending);
	if (rank == 0)
		printf("%s %.2f\n", name, took[times / 2] * 1e6 / (step == ping_pong ? 2 : 1));
	free(took);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks == 2) {
		measure("ping-64B", ping_pong, 64, 10000);
		measure("ping-1MiB", ping_pong, 1 << 20, 300);
	}
	measure("all-reduce", all_reduce, 64 << 10, 2000 / ranks);
	measure("barrier", barrier, 0, 4000 / ranks);
	measure("all-to-all", all_to_all, 4 << 10, 2000 / ranks);
	return MPI_Finalize();
}
