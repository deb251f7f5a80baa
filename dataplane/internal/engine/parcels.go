package engine

import (
	"slices"
	"time"
)

// A thread that has given the worker its core will have it back next. So it can place a short message
// itself, from an abi.Parcel, which spares a system call. To the engine that is a late copy, except that
// the completions are published first. The ACK still waits, and the next step takes back what the thread has left.

const (
	// A program that keeps the core for longer than this holds up the ACK. It gets no parcel for parcelPauses times as long.
	parcelPatience, parcelPauses, maxParcelPause = 100 * time.Microsecond, 20, 100 * time.Millisecond
	// parcelLook is how often an idle worker looks at a parcel that a thread has taken and not finished.
	parcelLook = time.Millisecond
)

// leaveParcel reports whether it has left a copy to the client. That stalls the client, so it must have nothing to send.
func (e *Engine) leaveParcel(c *Copy) bool {
	client, now := c.Client, e.turn.Now
	if c.kind != placing || c.leftAt != 0 || !client.bell.WantsParcel() || now < client.parcelsFrom ||
		client.bell.Pending() || client.ready[toLink].active || client.ready[toSelf].active ||
		slices.ContainsFunc(c.qps, func(q *QP) bool { return q.destroyed.Load() || !q.transport.CanCompleteEarly() }) ||
		!c.Batch.Pack(client.bell.Parcel()) {
		return false
	}
	c.late, c.leftAt = true, now
	e.copies.parcels = append(e.copies.parcels, c)
	for _, q := range c.qps {
		e.out.serve(q)
		q.transport.CompleteEarly(&e.turn)
	}
	return true
}

// collectParcels ends the copies that clients have made, and stages the others again.
func (e *Engine) collectParcels() {
	for i := 0; i < len(e.copies.parcels); {
		c := e.copies.parcels[i]
		parcel := c.Client.bell.Parcel()
		done := parcel.Empty()
		if !done && !parcel.Reclaim() {
			i++
			continue
		}
		e.copies.parcels, e.busy = slices.Delete(e.copies.parcels, i, i+1), true
		if took := e.turn.Now - c.leftAt; took > parcelPatience {
			c.Client.parcelsFrom = e.turn.Now + min(parcelPauses*took, maxParcelPause)
		}
		if done {
			e.endCopy(c)
		} else {
			e.copies.staged.push(c)
		}
	}
}

// abandonParcel is for a client that has been removed.
func (e *Engine) abandonParcel(client *Client) {
	if i := slices.Index(e.copies.parcels, client.copy); i >= 0 {
		e.copies.parcels = slices.Delete(e.copies.parcels, i, i+1)
		e.endCopy(client.copy)
	}
}

func (e *Engine) parcelDeadline() Time {
	if len(e.copies.parcels) == 0 {
		return Never
	}
	return e.turn.Now + parcelLook
}
