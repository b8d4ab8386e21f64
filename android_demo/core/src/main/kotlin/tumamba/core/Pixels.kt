package tumamba.core

import java.nio.Buffer
import java.nio.ByteBuffer
import java.nio.ByteOrder

/** An image that is read one row at a time, so that a 50 MP photo is never copied whole. */
interface Pixels {
    val width: Int
    val height: Int

    /** Writes row [y] to the start of [destination] as ARGB. Readers ignore alpha. */
    fun readRow(y: Int, destination: IntArray)
}

class ArgbPixels(val argb: IntArray, override val width: Int, override val height: Int) : Pixels {
    override fun readRow(y: Int, destination: IntArray) = System.arraycopy(argb, y * width, destination, 0, width)
}

/** The plane of a CameraX RGBA_8888 frame, read without a copy. [rowStride] is in bytes. */
class RgbaPixels(buffer: ByteBuffer, override val width: Int, override val height: Int, private val rowStride: Int) :
    Pixels {
    private val abgr = buffer.duplicate().also { it.seek(0) }.order(ByteOrder.LITTLE_ENDIAN).asIntBuffer()

    override fun readRow(y: Int, destination: IntArray) {
        abgr.seek(y * (rowStride / 4))
        abgr.get(destination, 0, width)
        for (x in 0 until width) {
            val pixel = destination[x]
            destination[x] = (pixel shl 16) or (pixel and 0xFF00) or (pixel ushr 16 and 0xFF)
        }
    }
}

// Declared on Buffer, since older Android versions lack the JDK's covariant overrides of position().
private fun Buffer.seek(index: Int) = position(index)
