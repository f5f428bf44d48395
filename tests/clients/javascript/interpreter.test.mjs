// The package `@e2b/code-interpreter`. The tests share one sandbox, which the last one ends.
import assert from 'node:assert/strict'
import { after, describe, test } from 'node:test'
import { Sandbox, TimeoutError } from '@e2b/code-interpreter'

const sandbox = await Sandbox.create({ envs: { SHARED: 'from create' } })
after(() => sandbox.kill())

async function run(code, options) {
  const execution = await sandbox.runCode(code, options)
  assert.equal(execution.error, undefined, execution.error?.traceback)
  return execution
}
const printed = async (code, options) => (await run(code, options)).logs.stdout.join('').trim()

const NODE = { show: (value) => `console.log(${value})`, variable: (name) => `process.env.${name} ?? ''` }
const LANGUAGES = {
  python: {
    keep: 'import os; kept = 42',
    show: (value) => `print(${value})`,
    variable: (name) => `os.environ.get('${name}', '')`,
    fail: 'raise ValueError("oops")',
  },
  bash: {
    keep: 'kept=42',
    show: (value) => `echo $${value}`,
    variable: (name) => name,
    fail: '(exit 3)',
  },
  javascript: { ...NODE, keep: 'const kept = await Promise.resolve(42)', fail: 'throw new Error("oops")' },
  typescript: { ...NODE, keep: 'const kept: number = 42', fail: 'throw new Error("oops" as string)' },
}

for (const [language, { keep, show, variable, fail }] of Object.entries(LANGUAGES)) {
  test(`${language} keeps state through an error, and sees the sandbox's and the cell's variables`, async () => {
    await run(keep, { language })
    assert.ok((await sandbox.runCode(fail, { language })).error)
    assert.equal(await printed(show('kept'), { language }), '42')
    assert.equal(await printed(show(variable('SHARED')), { language }), 'from create')
    assert.equal(await printed(show(variable('OWN')), { language, envs: { OWN: "it's ☃" } }), "it's ☃")
    assert.equal(await printed(show(variable('OWN')), { language }), '')
  })
}

test('a language that the image lacks is refused by name', async () => {
  await assert.rejects(sandbox.runCode('1', { language: 'cobol' }), /cobol/)
})

test('callbacks get output, results and errors, and cells are counted', async () => {
  const seen = []
  const callbacks = {
    onStdout: ({ line }) => seen.push(`out ${line.trim()}`),
    onStderr: ({ line }) => seen.push(`err ${line.trim()}`),
    onResult: ({ text }) => seen.push(`result ${text}`),
    onError: ({ name }) => seen.push(`error ${name}`),
  }
  const first = await run('import sys; print("a", flush=True); print("b", file=sys.stderr); 3', callbacks)
  const second = await sandbox.runCode('1 / 0', callbacks)
  assert.deepEqual(
    seen.filter((each) => !each.endsWith(' ')).sort(),
    ['err b', 'error ZeroDivisionError', 'out a', 'result 3'],
  )
  assert.equal(second.executionCount, first.executionCount + 1)
})

test('a cell that times out is interrupted, and its context lives on', async () => {
  await assert.rejects(sandbox.runCode('import time; time.sleep(600)', { timeoutMs: 1000 }), TimeoutError)
  assert.equal((await run('kept')).text, '42')
})

test('a context has its own state and folder, and is restarted and removed', async () => {
  const context = await sandbox.createCodeContext({ cwd: '/tmp', language: 'javascript' })
  const ids = async () => (await sandbox.listCodeContexts()).map((each) => each.id)
  assert.ok((await ids()).includes(context.id))
  assert.equal(await printed('var own = 1; console.log(process.cwd(), typeof kept)', { context }), '/tmp undefined')
  await sandbox.restartCodeContext(context)
  assert.equal(await printed('console.log(typeof own)', { context }), 'undefined')
  await sandbox.removeCodeContext(context)
  assert.ok(!(await ids()).includes(context.id))
})

test('another connection shares the state, and a table comes as data', async () => {
  const again = await Sandbox.connect(sandbox.sandboxId)
  const [table] = (await again.runCode('import pandas; pandas.DataFrame({"a": [1, kept]})')).results
  assert.deepEqual(table.data, { a: [1, 42] })
  assert.match(table.html, /<table/)
})

describe('charts', () => {
  const draw = async (code) => {
    const [result] = (await run(`import matplotlib.pyplot as plt\n${code}\nplt.show()`)).results
    assert.equal(Buffer.from(result.png, 'base64').toString('latin1', 1, 4), 'PNG')
    return result.chart
  }
  const points = [[1, 10], [2, 20]]
  const wedge = (label, angle) => ({ label, angle, radius: 1 })
  const box = { label: 'a', min: 1, first_quartile: 2, median: 3, third_quartile: 4, max: 4, outliers: [50] }

  for (const [type, code, elements] of [
    ['line', 'plt.plot([1, 2], [10, 20], label="a")', [{ label: 'a', points }]],
    ['scatter', 'plt.scatter([1, 2], [10, 20], label="a")', [{ label: 'a', points }]],
    ['bar', 'plt.bar(["a"], [3], label="g")', [{ label: 'a', group: 'g', value: 3 }]],
    ['pie', 'plt.pie([1, 3], labels=["a", "b"])', [wedge('a', 90), wedge('b', 270)]],
    ['box_and_whisker', 'plt.boxplot([[1, 2, 3, 4, 50]], tick_labels=["a"], patch_artist=True)', [box]],
    ['unknown', 'plt.gca().add_patch(plt.Circle((0, 0), 1))', []],
  ]) {
    test(type, async () => {
      const chart = await draw(`${code}; plt.title("Title")`)
      assert.deepEqual([chart.type, chart.title, chart.elements], [type, 'Title', elements])
    })
  }

  test('superchart, with labels, units and scales', async () => {
    const chart = await draw(`
figure, (left, right) = plt.subplots(1, 2)
left.semilogy([1, 2], [10, 100]); left.set_xlabel("Time (s)")
right.bar(["a"], [1])`)
    const [left, right] = chart.elements
    assert.deepEqual([chart.type, left.type, right.type], ['superchart', 'line', 'bar'])
    assert.deepEqual([left.x_label, left.x_unit, left.x_scale, left.y_scale], ['Time (s)', 's', 'linear', 'log'])
  })
})

test('a cell whose sandbox is killed says so', async () => {
  const running = sandbox.runCode('print(1, flush=True); time.sleep(600)', { onStdout: () => void sandbox.kill() })
  await assert.rejects(running, /sandbox was killed/i)
})
