import { setTimeout as pause } from 'node:timers/promises'

/** The first result of `probe` that does not throw. After a minute, its error. */
export async function eventually(probe) {
  const deadline = Date.now() + 60_000
  for (;;) {
    try {
      return await probe()
    } catch (error) {
      if (Date.now() > deadline) throw error
    }
    await pause(50)
  }
}
