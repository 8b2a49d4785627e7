//! Queues that are nearly always short, and at a start hold an item for each monitor.

use std::collections::VecDeque;

/// A queue keeps room for this many items.
const KEPT_CAPACITY: usize = 256;

/// Takes the first item. A long queue gives its memory back as it empties, so that moving its items
/// to another does not take the memory of both.
pub fn pop_shrinking<T>(queue: &mut VecDeque<T>) -> Option<T> {
    let item = queue.pop_front();
    if queue.len() + KEPT_CAPACITY < queue.capacity() / 4 * 3 {
        // With the spare room, an item that is added meanwhile does not double the queue again.
        queue.shrink_to(queue.len() + queue.len() / 16 + KEPT_CAPACITY);
    }
    item
}

/// The items in order, as [`pop_shrinking`] takes them.
pub fn drain_shrinking<T>(items: Vec<T>) -> impl Iterator<Item = T> {
    let mut queue = VecDeque::from(items);
    std::iter::from_fn(move || pop_shrinking(&mut queue))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_keeps_its_order_and_little_more_room_than_it_needs() {
        let mut queue = VecDeque::from_iter(0..100_000);
        for expected in 0..100_000 {
            assert_eq!(pop_shrinking(&mut queue), Some(expected));
            assert!(queue.capacity() <= (queue.len() + KEPT_CAPACITY) * 3 / 2);
        }
        assert_eq!(pop_shrinking(&mut queue), None);
    }
}
