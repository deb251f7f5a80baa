// Ping-pong, all-reduce and all-to-all, with every result checked, at sizes on both sides of the
// eager and rendezvous thresholds. With the argument "one-sided", also puts, gets and atomics.
// With "short", for many ranks, the messages have at most 16 KiB.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST = 1 << 18 };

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

// Each rank writes the next one's window between fences, and reads it back under a lock.
static void put_and_get(MPI_Win window, const int *exposed, int *out, int *in, int count)
{
	int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
	for (int i = 0; i < count; i++)
		out[i] = value(rank, count % 97, i);
	MPI_Win_fence(0, window);
	MPI_Put(out, count, MPI_INT, next, 0, count, MPI_INT, window);
	MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	for (int i = 0; i < count; i++)
		expect(exposed[i], value(previous, count % 97, i), "put", count);

	MPI_Win_lock_all(0, window);
	MPI_Get(in, count, MPI_INT, next, 0, count, MPI_INT, window);
	MPI_Win_unlock_all(window);
	for (int i = 0; i < count; i++)
		expect(in[i], out[i], "get", count);
	MPI_Barrier(MPI_COMM_WORLD);
}

// All ranks draw tickets from rank 0, which must give out each one once.
static void draw_tickets(void)
{
	enum { DRAWS = 20 };
	long *counter, one = 1, sum = 0, total;
	MPI_Win window;
	MPI_Win_allocate(sizeof(long), sizeof(long), MPI_INFO_NULL, MPI_COMM_WORLD, &counter, &window);
	*counter = 0;
	MPI_Barrier(MPI_COMM_WORLD);
	MPI_Win_lock_all(0, window);
	for (int i = 0; i < DRAWS; i++) {
		long ticket;
		MPI_Fetch_and_op(&one, &ticket, MPI_LONG, 0, 0, MPI_SUM, window);
		MPI_Win_flush(0, window);
		sum += ticket;
	}
	MPI_Win_unlock_all(window);
	MPI_Allreduce(&sum, &total, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	expect(total, ranks * DRAWS * (ranks * DRAWS - 1) / 2, "fetch-and-add", DRAWS);
	MPI_Win_free(&window);
}

static void one_sided(int *out, int *in)
{
	int *exposed = calloc(MOST, sizeof(int));
	MPI_Win window;
	MPI_Win_create(exposed, MOST * sizeof(int), sizeof(int), MPI_INFO_NULL, MPI_COMM_WORLD, &window);
	for (int count = 1; count <= MOST; count *= 8)
		put_and_get(window, exposed, out, in, count);
	MPI_Win_free(&window);
	draw_tickets();
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	int most = argc > 1 && strcmp(argv[1], "short") == 0 ? MOST / 64 : MOST;
	int *out = calloc((size_t)ranks * most, sizeof(int)), *in = calloc((size_t)ranks * most, sizeof(int));
	for (int count = 1; count <= most; count *= 8) {
		ping_pong(out, in, count);
		all_reduce(out, in, count);
		all_to_all(out, in, count);
	}
	if (argc > 1 && strcmp(argv[1], "one-sided") == 0)
		one_sided(out, in);
	MPI_Barrier(MPI_COMM_WORLD);
	printf("ok rank %d of %d\n", rank, ranks);
	return MPI_Finalize();
}
