// Ping-pong, all-reduce and all-to-all, with every result checked, at sizes on both sides of the
// eager and rendezvous thresholds.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static int rank, ranks;

static int value(int from, int to, int i)
{
	return from * 1000003 + to * 10007 + i;
}

static void expect(int got, int want, const char *what, int count)
{
	if (got != want) {
		fprintf(stderr, "rank %d: %s of %d: got %d, want %d\n", rank, what, count, got, want);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void ping_pong(int *out, int *in, int count)
{
	for (int peer = 1; peer < ranks; peer++) {
		if (rank == peer) {
			MPI_Recv(in, count, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			for (int i = 0; i < count; i++)
				out[i] = in[i] + 1;
			MPI_Send(out, count, MPI_INT, 0, 0, MPI_COMM_WORLD);
		} else if (rank == 0) {
			for (int i = 0; i < count; i++)
				out[i] = value(0, peer, i);
			MPI_Send(out, count, MPI_INT, peer, 0, MPI_COMM_WORLD);
			MPI_Recv(in, count, MPI_INT, peer, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			for (int i = 0; i < count; i++)
				expect(in[i], out[i] + 1, "ping-pong", count);
		}
	}
}

static void all_reduce(int *out, int *in, int count)
{
	for (int i = 0; i < count; i++)
		out[i] = value(rank, 0, i);
	MPI_Allreduce(out, in, count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < count; i++) {
		int sum = 0;
		for (int from = 0; from < ranks; from++)
			sum += value(from, 0, i);
		expect(in[i], sum, "all-reduce", count);
	}
}

static void all_to_all(int *out, int *in, int count)
{
	for (int i = 0; i < ranks * count; i++)
		out[i] = value(rank, i / count, i % count);
	MPI_Alltoall(out, count, MPI_INT, in, count, MPI_INT, MPI_COMM_WORLD);
	for (int i = 0; i < ranks * count; i++)
		expect(in[i], value(i / count, rank, i % count), "all-to-all", count);
}

int main(int argc, char **argv)
{
	enum { MOST = 1 << 18 };
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int *out = calloc((size_t)ranks * MOST, sizeof(int)), *in = calloc((size_t)ranks * MOST, sizeof(int));
	for (int count = 1; count <= MOST; count *= 8) {
		ping_pong(out, in, count);
		all_reduce(out, in, count);
		all_to_all(out, in, count);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	printf("ok rank %d of %d\n", rank, ranks);
	return MPI_Finalize();
}
