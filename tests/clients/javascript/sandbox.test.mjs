// The package `e2b`. The tests share one sandbox, except those that end theirs.
import assert from 'node:assert/strict'
import { once } from 'node:events'
import { writeFileSync } from 'node:fs'
import { after, describe, test } from 'node:test'
import * as e2b from 'e2b'
import { eventually } from './waiting.mjs'

const { Sandbox } = e2b
const metadata = { 'a b': 'c&d=%2F' }
const sandbox = await Sandbox.create({ envs: { SHARED: 'from create' }, metadata })
const { commands, files, pty, git } = sandbox
after(() => sandbox.kill())

const bytes = (text) => new TextEncoder().encode(text)
const output = async (command, options) => (await commands.run(command, options)).stdout.trim()
const listed = async (query) => (await Sandbox.list({ query }).nextItems()).map((each) => each.sandboxId)
const pick = (object, ...keys) => keys.map((key) => object[key])

describe('commands', () => {
  test('run as user at home, or as root', async () => {
    assert.equal(await output('echo $(id -un) $PWD $HOME'), 'user /home/user /home/user')
    assert.equal(await output('echo $(id -un) $HOME', { user: 'root' }), 'root /root')
    assert.equal(await output('sudo id -u'), '0')
    await assert.rejects(commands.run('true', { user: 'nobody-at-all' }), /nobody-at-all/)
  })

  test('take variables and a folder, which the next command does not inherit', async () => {
    const options = { envs: { OWN: 'é ☃' }, cwd: '/tmp' }
    assert.equal(await output('echo $SHARED, $OWN, $PWD', options), 'from create, é ☃, /tmp')
    assert.equal(await output('python -c "import os; print(os.environ.get(\'OWN\'))"'), 'None')
    await assert.rejects(commands.run('true', { cwd: '/missing' }), e2b.InvalidArgumentError)
  })

  test('stream both outputs, and throw with the exit code', async () => {
    const seen = { out: '', err: '' }
    const running = commands.run('yes ☃ | head -n 100000; echo oops >&2; exit 3', {
      onStdout: (text) => void (seen.out += text),
      onStderr: (text) => void (seen.err += text),
    })
    await assert.rejects(running, { name: 'CommandExitError', exitCode: 3, stderr: 'oops\n' })
    assert.ok(seen.out === '☃\n'.repeat(100_000))
    assert.equal(seen.err, 'oops\n')
  })

  test('time out', async () => {
    await assert.rejects(commands.run('sleep 600', { timeoutMs: 300 }), e2b.TimeoutError)
  })

  test('are listed, and killed', async () => {
    const { pid } = await commands.run('sleep 600', { background: true })
    assert.ok((await commands.list()).some((each) => each.pid === pid))
    assert.equal(await commands.kill(pid), true)
    await eventually(() => assert.rejects(commands.run(`kill -0 ${pid}`), e2b.CommandExitError))
    assert.equal(await commands.kill(999_999), false)
    await assert.rejects(commands.connect(999_999), e2b.NotFoundError)
  })

  test('take input, in calls and as a stream', async () => {
    const cat = await commands.run('cat', { background: true, stdin: true })
    await cat.sendStdin('')
    await cat.sendStdin('one\n')
    const stream = commands.streamInput(cat.pid)
    await stream.send(bytes('two\n'))
    await stream.close()
    await cat.closeStdin()
    assert.equal((await cat.wait()).stdout, 'one\ntwo\n')
  })

  test('give their output and exit code to a reader that connects later, even after the end', async () => {
    const first = await commands.run('echo before; cat; echo after >&2; exit 7', { background: true, stdin: true })
    await eventually(() => assert.equal(first.stdout, 'before\n'))
    await first.disconnect()
    const whole = { exitCode: 7, stdout: 'before\n', stderr: 'after\n' }
    const during = await commands.connect(first.pid)
    await commands.closeStdin(first.pid)
    await assert.rejects(during.wait(), whole)
    await assert.rejects((await commands.connect(first.pid)).wait(), whole)
  })

  test('serve the git module', async () => {
    await git.init('repo', { initialBranch: 'main' })
    await files.write('repo/README', 'first')
    assert.equal((await git.status('repo')).untrackedCount, 1)
    await git.add('repo')
    await git.commit('repo', 'Start', { authorName: 'Sample', authorEmail: 'sample@example.com' })
    await git.clone('/home/user/repo', { path: 'copy' })
    await git.createBranch('copy', 'work')
    assert.equal((await git.branches('copy')).currentBranch, 'work')
    assert.equal(await files.read('copy/README'), 'first')
  })
})

describe('terminals', () => {
  const screen = () => {
    const shown = { text: '', onData: (data) => void (shown.text += Buffer.from(data)) }
    return shown
  }

  test('have a size and variables, and take a second reader', async () => {
    const [first, second] = [screen(), screen()]
    const terminal = await pty.create({ cols: 80, rows: 24, envs: { WORD: 'warm' }, onData: first.onData })
    await pty.sendInput(terminal.pid, bytes('echo $WORD $(stty size)\n'))
    await eventually(() => assert.match(first.text, /warm 24 80/))
    await terminal.disconnect()
    const again = await pty.connect(terminal.pid, { onData: second.onData })
    await pty.resize(terminal.pid, { cols: 91, rows: 31 })
    await pty.sendInput(terminal.pid, bytes('stty size; exit\n'))
    assert.equal((await again.wait()).exitCode, 0)
    assert.match(second.text, /31 91/)
  })

  test('are killed', async () => {
    const terminal = await pty.create({ cols: 80, rows: 24, onData() {} })
    assert.equal(await pty.kill(terminal.pid), true)
    await assert.rejects(terminal.wait(), { exitCode: -1, error: 'signal: killed' })
  })
})

describe('files', () => {
  const binary = Uint8Array.from({ length: 300_000 }, (_, index) => index % 251)

  test('are written from, and read as, each kind of data', async () => {
    for (const options of [{}, { useOctetStream: true }, { gzip: true }]) {
      for (const data of [binary.buffer, new Blob([binary]), new Blob([binary]).stream()]) {
        await files.write('binary', data, options)
        assert.ok(Buffer.from(await files.read('binary', { format: 'bytes', ...options })).equals(binary))
      }
    }
    assert.equal((await files.read('binary', { format: 'blob' })).size, binary.length)
    const stream = await files.read('binary', { format: 'stream' })
    assert.equal((await new Response(stream).bytes()).length, binary.length)
    await files.write('binary', '')
    assert.equal(await files.read('binary'), '')
  })

  test('are written together, with their folders, anywhere', async () => {
    const paths = ['/home/user/a b/"é"%20.txt', '/new-at-the-top/deep/file', '/tmp/file']
    const written = await files.writeFiles(paths.map((path) => ({ path, data: path })))
    assert.deepEqual(written.map((each) => each.path), paths)
    assert.deepEqual(await Promise.all(paths.map((path) => files.read(path))), paths)
    assert.equal((await files.write('own', '', { user: 'root' })).path, '/root/own')
  })

  test('are described, listed, renamed and removed', async () => {
    assert.deepEqual([await files.makeDir('tree/inner'), await files.makeDir('tree/inner')], [true, false])
    await files.write('tree/inner/leaf', 'four')
    await commands.run('ln -s inner/leaf tree/link')
    const facts = async (path) => pick(await files.getInfo(path), 'type', 'mode', 'permissions', 'owner', 'group')
    assert.deepEqual(await facts('tree/inner/leaf'), ['file', 0o644, '-rw-r--r--', 'user', 'user'])
    assert.deepEqual(await facts('tree/inner'), ['dir', 0o755, 'drwxr-xr-x', 'user', 'user'])
    assert.equal((await files.getInfo('tree/link')).symlinkTarget, '/home/user/tree/inner/leaf')
    const names = async (depth) => (await files.list('tree', { depth })).map((each) => each.name)
    assert.deepEqual([await names(1), await names(2)], [['inner', 'link'], ['inner', 'leaf', 'link']])

    assert.deepEqual(pick(await files.rename('tree/inner/leaf', 'tree/moved'), 'name', 'size'), ['moved', 4])
    await files.remove('tree')
    await files.remove('tree')
    assert.equal(await files.exists('tree'), false)
    for (const call of ['read', 'list', 'getInfo']) await assert.rejects(files[call]('tree'), e2b.FileNotFoundError)
    await assert.rejects(files.rename('tree', 'other'), e2b.FileNotFoundError)
  })

  test('keep metadata until they are written again', async () => {
    const metadata = { author: 'sample' }
    assert.deepEqual((await files.write('tagged', '1', { metadata })).metadata, metadata)
    assert.deepEqual((await files.rename('tagged', 'renamed')).metadata, metadata)
    await files.write('renamed', '2')
    assert.equal((await files.getInfo('renamed')).metadata, undefined)
  })

  test('are watched, in new folders too', async () => {
    const events = []
    const sees = (type, name) =>
      eventually(() => events.find((each) => each.type === type && each.name === name) ?? assert.fail(type + name))
    await files.makeDir('watched')
    const watch = await files.watchDir('watched', (event) => void events.push(event), {
      recursive: true,
      includeEntry: true,
    })
    await files.makeDir('watched/new')
    await sees('create', 'new')
    await files.write('watched/new/file', 'four')
    assert.equal((await sees('write', 'new/file')).entry.size, 4)
    await commands.run('cd watched/new && chmod 600 file && mv file moved && rm moved')
    await Promise.all([sees('chmod', 'new/file'), sees('rename', 'new/file'), sees('remove', 'new/moved')])
    await watch.stop()

    await assert.rejects(files.watchDir('missing', () => {}), e2b.FileNotFoundError)
    await assert.rejects(files.watchDir('/etc/passwd', () => {}), e2b.InvalidArgumentError)
  })

  test('go up and down by signed URLs, until those expire', async () => {
    const answer = async (url, options) => {
      const response = await fetch(await url, options)
      return [response.status, await response.text()]
    }
    const body = new FormData()
    body.append('file', 'signed')
    for (const [user, path] of [[undefined, '/home/user/a&b'], ['root', '/root/a&b']]) {
      const options = { user, useSignatureExpiration: 600 }
      const [status, stored] = await answer(sandbox.uploadUrl('a&b', options), { method: 'POST', body })
      assert.deepEqual([status, JSON.parse(stored)], [200, [{ name: 'a&b', path, type: 'file' }]])
      assert.deepEqual(await answer(sandbox.downloadUrl('a&b', options)), [200, 'signed'])
    }
    const [status, refusal] = await answer(sandbox.downloadUrl('a&b', { useSignatureExpiration: -10 }))
    assert.deepEqual([status, JSON.parse(refusal)], [401, { code: 401, message: 'signature is already expired' }])
  })
})

describe('previews', () => {
  const SERVER = `
from aiohttp import web

async def answer(request):
    socket = web.WebSocketResponse()
    if not socket.can_prepare(request):
        return web.Response(text=request.host)
    await socket.prepare(request)
    await socket.send_str((await socket.receive_str()).upper())
    return socket

app = web.Application()
app.router.add_get("/", answer)
web.run_app(app, host="127.0.0.1", port=8000)
`
  const serve = async (host, headers) => {
    await host.files.write('server.py', SERVER)
    await (await host.commands.run('python3 server.py', { background: true, timeoutMs: 0 })).disconnect()
    return eventually(async () => {
      const response = await fetch(`https://${host.getHost(8000)}`, { headers })
      assert.equal(response.status, 200)
      return response.text()
    })
  }

  test('reach a server on loopback, by HTTP and WebSocket, and say when a port is closed', async () => {
    assert.equal(await serve(sandbox), 'localhost:8000')
    const socket = new WebSocket(`wss://${sandbox.getHost(8000)}`)
    await once(socket, 'open')
    socket.send('hello')
    assert.equal((await once(socket, 'message'))[0].data, 'HELLO')
    socket.close()

    const closed = await fetch(`https://${sandbox.getHost(3000)}`)
    assert.equal(closed.status, 502)
    assert.match((await closed.json()).message, /port is not open/)
  })

  test('can be private and mask the host, and end with their sandbox, as its commands do', async () => {
    const network = { allowPublicTraffic: false, maskRequestHost: 'app.example:${PORT}' }
    const other = await Sandbox.create({ network })
    const [url, headers] = [`https://${other.getHost(8000)}`, { 'E2B-Traffic-Access-Token': other.trafficAccessToken }]
    assert.equal(await serve(other, headers), 'app.example:8000')
    assert.equal((await fetch(url)).status, 403)
    const running = await other.commands.run('sleep 600', { background: true })

    assert.deepEqual([await other.kill(), await Sandbox.kill(other.sandboxId)], [true, false])

    await assert.rejects(running.wait(), /sandbox was killed or reached its end of life/)
    assert.equal(await other.isRunning(), false)
    const gone = await fetch(url, { headers })
    assert.equal(gone.status, 502)
    assert.match((await gone.json()).message, /was not found/)
    await assert.rejects(Sandbox.connect(other.sandboxId), e2b.SandboxNotFoundError)
  })
})

describe('a sandbox', () => {
  const end = async () => (await sandbox.getInfo()).endAt.getTime()

  test('is described, listed and measured', async () => {
    assert.deepEqual(pick(await sandbox.getInfo(), 'templateId', 'state', 'metadata'), ['base', 'running', metadata])
    assert.deepEqual(await listed({ metadata }), [sandbox.sandboxId])
    assert.deepEqual(await listed({ metadata: { 'a b': 'c' } }), [])
    assert.ok((await sandbox.getMetrics()).at(-1).memTotal > 0)
    assert.deepEqual(await sandbox.getMetrics({ end: new Date(Date.now() - 86_400_000) }), [])
  })

  test('takes any timeout, but connecting only lengthens it', async () => {
    await sandbox.setTimeout(1_000_000)
    const set = await end()
    assert.ok(set > Date.now() + 900_000)
    await Sandbox.connect(sandbox.sandboxId, { timeoutMs: 10_000 })
    assert.equal(await end(), set)
    await sandbox.connect({ timeoutMs: 2_000_000 })
    assert.ok((await end()) > set)
  })

  test('is refused what Sandfleet cannot do, by name', async () => {
    await assert.rejects(Sandbox.create('bas'), /bas does not exist; did you mean base/)
    await assert.rejects(Sandbox.create({ apiKey: `e2b_${'0'.repeat(40)}` }), e2b.AuthenticationError)
    await assert.rejects(sandbox.createSnapshot({ mode: 'full' }), /neither memory nor processes/)
  })

  test('is saved as a snapshot, and forked', async () => {
    await files.write('saved', 'before')
    const { snapshotId } = await sandbox.createSnapshot()
    const copies = [await Sandbox.create(snapshotId), ...(await sandbox.fork())]
    for (const copy of copies) {
      assert.equal(await copy.files.read('saved'), 'before')
      await copy.kill()
    }
    assert.deepEqual([await Sandbox.deleteSnapshot(snapshotId), await Sandbox.deleteSnapshot(snapshotId)], [true, false])
  })

  const hasProcess = async (pid) => (await commands.list()).some((each) => each.pid === pid)
  const startProcess = async () => {
    const running = await commands.run('sleep 600', { background: true, timeoutMs: 0 })
    await running.disconnect()
    return running.pid
  }

  test('keeps its processes, files and variables through a pause, and no processes in one of files', async () => {
    await files.write('/var/tmp/kept', 'outside the volume')
    const pid = await startProcess()
    assert.deepEqual([await sandbox.pause(), await sandbox.pause()], [true, false])
    assert.deepEqual(await listed({ state: ['paused'] }), [sandbox.sandboxId])
    assert.equal(await sandbox.isRunning(), false)
    await sandbox.connect()
    assert.equal(await hasProcess(pid), true)

    await sandbox.pause({ mode: 'filesystem' })
    await sandbox.connect()
    assert.equal(await hasProcess(pid), false)
    assert.equal(await output('echo $SHARED, $(cat /var/tmp/kept)'), 'from create, outside the volume')
  })

  test('pauses at its timeout, and wakes on a call', async () => {
    const lifecycle = { onTimeout: 'pause', autoResume: true }
    const other = await Sandbox.create({ lifecycle, timeoutMs: 1000 })
    await eventually(async () => assert.equal((await other.getInfo()).state, 'paused'))
    assert.equal((await other.commands.run('echo awake')).stdout, 'awake\n')
    const info = await other.getInfo()
    assert.deepEqual([info.state, ...pick(info.lifecycle, 'onTimeout', 'autoResume')], ['running', 'pause', true])
    await other.kill()
  })
})

test('a template is built with an upload, tagged, and created from', async () => {
  const { Template } = e2b
  writeFileSync('greeting', 'hello')
  const logs = []
  const template = Template({ fileContextPath: '.' })
    .fromImage('python:3.12')
    .copy('greeting', '/srv/', { forceUpload: true, resolveSymlinks: true })
    .runCmd('cat /srv/greeting; echo " from the build"')
  assert.equal(await Template.exists('greeter'), false)
  const built = await Template.build(template, 'greeter', { onBuildLogs: (entry) => logs.push(entry.message) })
  assert.match(logs.join('\n'), /hello from the build/)
  assert.deepEqual(await Template.assignTags('greeter', 'v1'), { buildId: built.buildId, tags: ['v1'] })
  const made = await Sandbox.create('greeter:v1')
  assert.equal(await made.files.read('/srv/greeting'), 'hello')
  await made.kill()
  await Template.removeTags('greeter', 'v1')
  assert.deepEqual((await Template.getTags('greeter')).map((each) => each.tag), ['default'])
  await assert.rejects(Sandbox.create('greeter:v1'), /404.*not found/)
})
